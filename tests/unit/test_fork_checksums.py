"""A fork is known by its source: what counts as an edit of a definition, and what does not."""

import contextlib
import inspect
import operator
import sys
import types

import pytest
import torch
from forks import after, load_fork
from support import CPU, STOCK, OffTheCpu, toy_settings

import train_gpt as tg
from looped_nanogpt.speed import forks, stock, trials


def test_the_stored_checksums_are_the_scripts():
    assert forks.all_checksums() == stock.CHECKSUMS, "run: python -m looped_nanogpt.speed.forks"
    assert "unknown" not in stock.CHECKSUMS.values()


def test_each_method_that_the_package_overrides_calls_the_scripts_or_is_known():
    classes = {x for module in STOCK.package.values() for x in vars(module).values() if isinstance(x, type)}
    unknown = []
    for subclass in classes:
        bases = [base for base in subclass.__mro__[1:] if base.__module__ == tg.__name__]
        if not (bases and subclass.__module__.startswith("looped_nanogpt.")):
            continue
        source = inspect.getsource(subclass)
        for name in vars(subclass):
            base = next((base for base in bases if name in vars(base)), None)
            if base and f"def {name}(" in source and f"super().{name}" not in source:
                unknown += {f"{base.__name__}.{name}"} - stock.CHECKSUMS.keys()
    assert STOCK.RunHooks in classes and not unknown, "add these to REPLACES"


def model_of(build, kind=None):
    return (kind or build.GPT)(build.make_config(toy_settings(depth=3)))


def with_inner_functions(code):
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {code}.union(*map(with_inner_functions, inner))


def functions_among(names):
    """The code of the script's functions that have these names; of an autograd.Function, its two passes."""
    functions = []
    for name in names:
        value = operator.attrgetter(name)(tg)
        if isinstance(value, types.FunctionType):
            functions.append(value)
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            functions += [value.forward, value.backward]
    return {function.__code__ for function in functions}


@contextlib.contextmanager
def tracing():
    """Yields a set, which gathers the script's functions that the block enters."""
    entered = set()

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename == tg.__file__:
            entered.add(frame.f_code)

    sys.setprofile(note)
    try:
        yield entered
    finally:
        sys.setprofile(None)


def calls_by_way():
    """For each faster way, calls that take every branch of what it stands for."""
    model, kernels, flash = model_of(STOCK), tg.Kernels(), tg.Kernels()
    flash.flash_attention = True
    config = model.config
    x, index = torch.randn(8, config.dim, requires_grad=True), torch.arange(8)

    heads = x.unflatten(1, (config.heads, -1))
    documents = torch.tensor([0, 3, 8]), 8, 5, 2
    cos_sin = tg.rotary_cos_sin(index, torch.rand(config.head_dim // 4), paired=False)
    inputs = tg.AttentionInputs(cos_sin, torch.ones(()), attend=None), (index == 0)[:, None]
    attentions = [tg.Attention(config, layer) for layer in (tg.Layer(key_shift=True), tg.Layer(narrow_qk=True))]
    mlp, experts = tg.MLP(config), tg.Experts(config)

    uncompiled = types.SimpleNamespace(device=CPU, dtype=torch.float32, compiled=lambda function: function)

    plain = tg.Targets(index[:, None], torch.ones(8, 1), candidates=None)
    pointing = plain._replace(gate=-1, copy_mass=torch.rand(8, 2))
    sampled = pointing._replace(candidates=torch.arange(16), head_grad_mask=index % 4 == 0)
    masked = pointing._replace(pair_mask=torch.zeros(8, config.padded_vocab // 8, dtype=torch.uint8))

    members = {"ngram.table": (torch.randn(8, 4), config.recipe.groups["ngram"])}
    table = tg.RowBank(members, (4,), True, config, kernels, tg.World(CPU))
    table.route, table.grads = tg.Route(tg.Rows(index, index), sent=[8], received=[8]), torch.randn(8, 4)
    plan = tg.plan_step(config, 1)
    numbers = table.numbers(plan)

    def update_rows():
        tg.row_adam_state(table.weight)
        table.update(plan, numbers)
        return [x]

    return {
        "lookup": lambda: [kernels.lookup(x, tg.Rows(index, index))],
        "linear": lambda: [kernels.linear(x, x)],
        "linear_qkv": lambda: [kernels.linear_qkv(x, x)],
        "linear_router": lambda: [kernels.linear_router(x, x)],
        "rows": update_rows,
        "attention": lambda: [its.attention(*documents)(heads, heads, heads) for its in (kernels, flash)],
        "experts": lambda: [kernels.experts(experts, its, index) for its in (x, x.as_subclass(OffTheCpu))],
        "copy_mass": lambda: [kernels.copy_mass(x, x, x[:, 0], tg.CopyInputs(index, index, 0 * index))],
        "qkv": lambda: [y for attention in attentions for y in kernels.qkv(attention, x, *inputs)],
        "mlp": lambda: [kernels.mlp(mlp, x)],
        "training": lambda: [kernels.train_losses(model, x, its) for its in (plain, pointing, sampled)],
        "adam": lambda: [y.requires_grad_() for y in trials._exercise_adam(uncompiled, config)],
        "validation": lambda: [kernels.val_losses(model, x, its) for its in (plain, pointing, masked)],
    }


@pytest.mark.parametrize("way", forks.STANDS_FOR)
def test_a_definition_enters_no_function_that_lacks_a_checksum(way, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", lambda q, k, v, *args, **named: v)
    calls = calls_by_way()[way]
    with tracing() as entered:
        sum(y.sum() for y in calls()).backward()
    known = set().union(*map(with_inner_functions, functions_among(forks.checksums(way))))
    assert [code.co_name for code in entered - known] == []
    assert functions_among(forks.STANDS_FOR[way].split()) <= entered


LM_LOSS = "def lm_loss(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:\n"
LOG_Z = "    log_z = logits.logsumexp(1, keepdim=True)\n"
RELU = "        hidden = F.relu(hidden).square()\n"
HARMLESS = {
    "a comment": after(LOG_Z, "    # A remark.\n\n"),
    "a comment at the margin": after(RELU, "#        hidden = F.gelu(hidden)\n"),
    "another docstring": ("A weighted sum of K cross-entropies", "Some cross-entropies"),
    "a new docstring": after("    def mlp(self, mlp: MLP, x: Tensor) -> Tensor:\n", '        """A remark."""\n'),
    "a signature's annotations": (LM_LOSS, "def lm_loss(logits, ids: Any, weights):\n"),
    "a local's annotation": (LOG_Z, LOG_Z.replace("log_z", "log_z: Tensor")),
    "a line broken": (LOG_Z, "    log_z = logits.logsumexp(\n        1,\n        keepdim=True,\n    )\n"),
    "a constant that the faster ways read": ("CAP_SHIFT = 5.0", "CAP_SHIFT = 4.0"),
}


def test_what_computes_nothing_else_costs_no_faster_way(tmp_path):
    for name, edit in HARMLESS.items():
        fork = load_fork(tmp_path, [edit])
        assert fork.changed_ways(model_of(fork)) == {}, name


def before_main(code):
    return "\ndef main() -> int:\n", f"\n{code}\n\n\ndef main() -> int:\n"


DOUBLED = """def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


"""
COUNTED = {  # the edit, and the faster ways that step aside with the definition that they name
    "a method assigned later": (
        before_main("def twice(self, x, weight):\n    return 2 * F.linear(x, weight)\n\n\nKernels.linear = twice"),
        dict(linear="Kernels.linear", mlp="Kernels.linear"),
    ),
    "a function with no source": (
        before_main('lm_loss = eval("lambda logits, ids, weights: logits.sum(1)")'),
        dict(training="lm_loss"),
    ),
    "a decorator": ((LM_LOSS, f"{DOUBLED}@doubled\n{LM_LOSS}"), dict(training="lm_loss")),
    "a wrapper put on later": (before_main(f"{DOUBLED}lm_loss = doubled(lm_loss)"), dict(training="lm_loss")),
    "a function that a definition calls": (("eps=2**-23", "eps=1e-6"), dict(qkv="rms", mlp="rms")),
    "a backward pass": (
        ("estimate = 4 *", "estimate = 2 *"),
        dict.fromkeys(("training", "validation"), "SampledHeadGrad"),
    ),
    "a renamed local": (
        (
            "    scores = scores.masked_fill(~visible, -math.inf)\n    weights = torch.cat((scores,",
            "    seen = scores.masked_fill(~visible, -math.inf)\n    weights = torch.cat((seen,",
        ),
        dict(copy_mass="pointer_weights"),
    ),
}


@pytest.mark.parametrize("name", COUNTED)
def test_an_edit_counts_however_it_is_made(name, tmp_path):
    edit, expected = COUNTED[name]
    fork = load_fork(tmp_path, [edit])
    assert fork.changed_ways(model_of(fork)) == {way: f"{named} has changed" for way, named in expected.items()}


def test_a_subclass_counts():
    class Halved(tg.GPT):
        def logits(self, states, targets=None):
            return super().logits(states, targets) / 2

    class Swapped(tg.Attention):
        def project(self, x, kernels):
            q, k, v = super().project(x, kernels)
            return k, q, v

    assert set(forks.changed_ways(model_of(STOCK, Halved))) == {"training", "validation"}
    model = model_of(STOCK)
    assert forks.changed_ways(model) == {}
    model.blocks[0].attention = Swapped(model.config, model.layers[0])
    assert set(forks.changed_ways(model)) == {"qkv"}


@pytest.mark.parametrize("change", ["forward_hook", "forward_pre_hook", "full_backward_hook", "subclass"])
def test_an_mlp_with_a_hook_or_of_a_subclass_is_called(change):
    calls = []

    class Watched(tg.MLP):
        def forward(self, x, kernels):
            calls.append(self)
            return super().forward(x, kernels)

    model = model_of(STOCK)
    first, last = model.blocks[0], model.blocks[-1]
    if change == "subclass":
        first.mlp = Watched(model.config)
    else:
        getattr(first.mlp, f"register_{change}")(lambda module, *_: calls.append(module))
    kernels = STOCK.FastKernels(CPU, triton_mlp=True)
    kernels.adapt_to(model)
    assert list(kernels.fast_mlps) == [last.mlp] and "not using the Triton MLP in 1 of 2 layers" in kernels.summary()
    kernels.mlp(first.mlp, torch.randn(4, model.config.dim, requires_grad=True)).sum().backward()
    assert calls == [first.mlp]


FLASH = "window_size=(window, 0), scale=1.0)", "window_size=(window, 0), scale=3.0)"
PLAIN = "visible, scale=1.0)", "visible, scale=3.0)"


@pytest.mark.parametrize(
    ("edits", "used", "scales"),
    [([FLASH], "flash", [3.0]), ([FLASH, PLAIN], "flash", [3.0]), ([PLAIN], "plain", []), ([], "flash", [1.0])],
    ids=["flash", "both", "plain", "neither"],
)
def test_the_branch_of_attention_that_was_edited_is_the_one_that_runs(edits, used, scales, tmp_path, monkeypatch):
    seen = []

    def varlen_attn(q, k, v, *documents, window_size, scale):
        seen.append(scale)
        return q + k + v

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    fork = load_fork(tmp_path, edits)
    kernels = fork.FastKernels(CPU, flash_attention=True)
    kernels.adapt_to(model_of(fork))
    trials._exercise_attention(kernels)
    assert seen == scales and f"attention={used}" in kernels.summary()
    assert ("not using a faster attention (Kernels.attention has changed)" in kernels.summary()) == bool(edits)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (
            ("    def compiled(self", "    def linear(self, x, w):\n        return x @ w.T\n\n    def compiled(self"),
            "linear",
        ),
        (("use_reentrant=False) for", "use_reentrant=False).clamp(max=9) for"), "train_losses"),
    ],
)
def test_an_edit_of_compiled_kernels_that_the_package_would_bypass_is_an_error(edit, name, tmp_path):
    fork = load_fork(tmp_path, [edit])
    with pytest.raises(fork.UsageError, match=f"would bypass your CompiledKernels.{name}; edit Kernels.{name}"):
        fork.refuse_bypassed_edits()
