"""The script's definitions: the faster ways equal them, follow an edit of them, and a checkpoint knows them again."""

import functools
import math

import pytest
import torch
from forks import DOCUMENTED, after, load_fork
from support import CPU, STOCK, DenseExperts, inputs_of, learnable_tokens, opened_trainer, toy_settings

import train_gpt as tg
from looped_nanogpt.common import autograd_leaves, relative_error
from looped_nanogpt.run.checkpoints import is_own_model
from looped_nanogpt.run.settings import make_config
from looped_nanogpt.speed import trials
from looped_nanogpt.speed.fast import FastKernels

TOKENS = learnable_tokens(0, 65)


def looped_config(module, recipe, **settings):
    return module.make_config(toy_settings(preset=[recipe], loop_passes=2, **settings))


def states_and_gradients(module, trainer, kernels):
    """One pass of the trainer's model, computed by these kernels. Also its training and validation losses."""
    plan = module.plan_step(trainer.config, 0)
    batch, ngram_rows = inputs_of(trainer, TOKENS, plan, training=True)
    model = trainer.model.with_kernels(kernels)
    model.zero_grad(set_to_none=False)
    loss = model.loss(batch, plan, ngram_rows)
    loss.backward()
    leaves = dict(model.named_parameters()) | {"ngram_rows": ngram_rows}
    results = {name: x.grad.clone() for name, x in leaves.items() if x is not None and x.grad is not None}
    with torch.no_grad():
        states, copy, _ = model.features(batch, plan, model.tables(plan, ngram_rows))
        (targets,) = batch.targets
        next_tokens = targets._replace(ids=targets.ids[:, :1], weights=torch.ones(len(states), 1), copy_mass=copy)
        return results | {"loss": loss, "states": states, "val_losses": kernels.val_losses(model, states, next_tokens)}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert (got[name] - value).norm() <= 1e-3 * value.norm() + 1e-4, name  # a scalar's terms may cancel


@pytest.mark.parametrize("recipe", tg.RECIPES)
def test_the_fast_kernels_equal_their_definitions(recipe):
    trainer = opened_trainer(looped_config(STOCK, recipe))
    assert trainer.kernels.notes == [] and trainer.kernels.fused_train_loss and trainer.kernels.fused_val_loss
    expected = states_and_gradients(tg, trainer, tg.Kernels())
    assert [name for name, value in expected.items() if not value.any()] == ["embed"]  # still tied
    assert "loop.gate" in expected and ("ngram_rows" in expected) == (recipe != "record88")
    assert_same(states_and_gradients(tg, trainer, trainer.kernels), expected)


class PlainWays(FastKernels):
    """In plain torch, what the Triton kernels compute that have no faster way on a CPU to stand for them."""

    def copy_mass(self, q, k, sink_scores, copy_inputs):
        index = torch.arange(len(q))
        visible = (copy_inputs.earliest[:, None] <= index) & (index < index[:, None])
        scores = torch.where(visible, q @ k.T / math.sqrt(q.shape[1]), -math.inf)
        log_totals = torch.cat((scores, sink_scores[:, None]), 1).logsumexp(1)
        right = copy_inputs.next_tokens[:, None] == copy_inputs.tokens
        copied = ((scores - log_totals[:, None]).exp() * right).sum(1)
        return torch.stack((copied, (sink_scores - log_totals).exp()), 1)

    def experts(self, experts, x, choice):
        hidden = torch.einsum("td,thd->th", x, experts.up[choice]).relu().square()
        return torch.einsum("th,thd->td", hidden, experts.down[choice])

    def qkv(self, attention, x, inputs, first):
        weights = attention.q, attention.k, attention.v
        q, k, v = ((attention.qkv_scale * x @ weight.T).unflatten(1, (attention.heads, -1)) for weight in weights)
        cos, sin = inputs.cos_sin[:, :, 0].repeat(1, 1, attention.heads // 2, 1).unbind(1)
        heads = torch.stack((q, k))
        heads = heads * (heads.square().mean(-1, keepdim=True) + 2**-23).rsqrt()
        x1, x2, unrotated = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
        q, k = torch.cat((x1 * cos + x2 * sin, x2 * cos - x1 * sin, unrotated), -1)
        if attention.layer.key_shift:
            half = k.shape[-1] // 2
            earlier = torch.arange(len(k)) - 1 + first[:, 0].long()
            k = torch.cat((k[..., :half], k[earlier, :, half:]), -1)
        return inputs.scale * q, k, v


EXERCISES = {
    "attention": (trials._exercise_attention, tg.Kernels),
    "copy_mass": (trials._exercise_pointer, tg.Kernels),
    "sorted experts": (trials._exercise_experts, tg.Kernels),
    "dense experts": (trials._exercise_experts, DenseExperts),
    **{
        f"qkv of {name}": (
            functools.partial(trials._exercise_qkv, config=tg.Config(heads=2, recipe=recipe)),
            tg.Kernels,
        )
        for name, recipe in tg.RECIPES.items()
    },
}


@pytest.mark.parametrize("size", [1, 300])
@pytest.mark.parametrize("name", EXERCISES)
def test_a_definition_is_what_its_faster_way_computes(name, size):
    """In float64, where a faint change shows, and again on inputs so large that a clamp does."""
    exercise, definitions = EXERCISES[name]
    job = functools.partial(exercise, head_dim=8, size=size)
    got, expected = (trials._outputs(job, kind(CPU, torch.float64)) for kind in (PlainWays, definitions))
    assert relative_error(got, expected) < 1e-9


def narrow_head(recipe):
    """A model with a head of 4 channels in float64, states whose logits go far into the cap, and their targets."""
    config = looped_config(STOCK, recipe, depth=2)
    model = tg.GPT(config).with_kernels(FastKernels(CPU, torch.float64))
    torch.manual_seed(0)
    model.head = torch.nn.Parameter(10 * torch.randn(len(model.head), 4, dtype=torch.float64))
    states = torch.randn(8, 4, dtype=torch.float64)
    targets = tg.Targets(torch.randint(config.vocab_size, (8, 4)), torch.rand_like(states), None)
    targets.ids[:3] = torch.tensor([[0], [config.start_token], [config.vocab_size - 1]])  # likely to be special
    if config.recipe.pointer:
        model.head.data[config.vocab_size] = 20 * states[0]  # so that alpha goes from near 1 to near 0
        targets = targets._replace(gate=config.vocab_size, copy_mass=torch.rand(8, 2, dtype=torch.float64) / 2)
    return model, states, targets


@pytest.mark.parametrize("sampled", ["nothing", "softmax", "softmax and head gradient"])
@pytest.mark.parametrize("recipe", ["record88", "pr393"])
def test_the_fused_training_loss_is_the_scripts(recipe, sampled):
    model, states, targets = narrow_head(recipe)
    rows = torch.arange(len(model.head))
    if "softmax" in sampled:
        gates = [] if targets.gate is None else [targets.gate]
        rows, ids = targets.ids.unique(return_inverse=True)
        rows = torch.cat((rows, rows.new_tensor(gates)))
        targets = targets._replace(ids=ids, candidates=rows, gate=-1 if gates else None)
    if "head gradient" in sampled:
        targets = targets._replace(head_grad_mask=torch.arange(len(states)) % 4 == 1)

    inputs = [x.requires_grad_() for x in (states, targets.copy_mass, model.head) if x is not None]
    losses = model.train_losses(states, targets)
    assert autograd_leaves(losses) == set(inputs)
    expected = losses, *torch.autograd.grad(losses.sum(), inputs)
    *fused, head_grad = model.kernels.learn(states, model.head[rows], targets, model.config.softcap)
    head_grad = torch.zeros_like(model.head).index_copy(0, rows, head_grad)
    assert relative_error([x for x in (*fused, head_grad) if x is not None], expected) < 1e-9


@pytest.mark.parametrize("recipe", ["record88", "pr393"])
@torch.no_grad()
def test_the_fused_validation_loss_is_the_scripts(recipe):
    model, states, targets = narrow_head(recipe)
    targets = targets._replace(ids=targets.ids[:, :1], weights=targets.weights[:, :1])
    fused = model.kernels.score(states, model.head, targets, model.config.softcap)
    assert relative_error([fused], [model.val_losses(states, targets)]) < 1e-9


LINEAR = '"""The faster way has its forward product in FP8."""\n'
LINEAR_QKV = 'The faster way has all its products in FP8, with --fp8-layers."""\n'
KERNEL_EDITS = {
    "lookup": (
        "F.embedding(rows.distinct[rows.inverse], table)",
        "F.embedding(rows.distinct[rows.inverse], 2 * table)",
    ),
    "linear": after(LINEAR, "        x = x.tanh()\n"),
    "linear_qkv": after(LINEAR_QKV, "        x = x.tanh()\n"),
    "attention": ("visible, scale=1.0)", "visible, scale=3.0)"),
    "mlp": ("return mlp(x, self)", "return mlp(x, self).tanh()"),
}


@pytest.mark.parametrize("name", KERNEL_EDITS)
def test_an_edited_definition_takes_effect_and_is_noted(name, tmp_path):
    fork = load_fork(tmp_path, [KERNEL_EDITS[name]])
    for recipe in ("pr393", "record88", "record92"):
        stock, config = opened_trainer(looped_config(STOCK, recipe, depth=3)), looped_config(fork, recipe, depth=3)
        trainer = opened_trainer(config, module=fork)
        expected = states_and_gradients(fork, trainer, fork.Kernels())
        assert relative_error([states_and_gradients(tg, stock, stock.kernels)["states"]], [expected["states"]]) > 0.01
        assert_same(states_and_gradients(fork, trainer, trainer.kernels), expected)

    # In FP8, where every definition has a faster way. What has stepped aside is exact again.
    kernels = fork.FastKernels(CPU, torch.bfloat16, fp8=True, fp8_layers=True, flash_attention=name == "attention")
    mlp = opened_trainer(config, kernels, module=fork).model.blocks[0].mlp
    plain, x = fork.Kernels(CPU, torch.bfloat16), torch.randn(32, 16).bfloat16()
    note = "not using the FP8 MLP in" if name == "mlp" else f"not using a faster {name} (Kernels.{name} has changed)"
    assert note in kernels.summary()
    assert ("attention=plain" in kernels.summary()) == (name == "attention") and not kernels.uses_flash
    for linear in ("linear", "linear_qkv"):
        assert torch.equal(getattr(kernels, linear)(x, mlp.up), getattr(plain, linear)(x, mlp.up)) == (name == linear)
    assert torch.equal(kernels.mlp(mlp, x), fork.Kernels.mlp(kernels, mlp, x)) == (name in ("mlp", "linear"))


MODEL_EDITS = {
    "the MLP": [("hidden = F.relu(hidden).square()", "hidden = F.gelu(hidden)")],
    "the softcap": [("CAP_SHIFT = 5.0", "CAP_SHIFT = 4.0")],
    "the hash formula": [("functools.reduce(np.bitwise_xor, terms)", "functools.reduce(np.add, terms)")],
}
HARMLESS_EDITS = {
    "a comment": [after("GPT2_VOCAB = 50257\n", "# A note.\n")],
    "training alone": [
        *DOCUMENTED["A z-loss"],
        *DOCUMENTED["A new optimizer"],
        ("return hidden @ self.down", "return F.dropout(hidden, 0.1, self.training) @ self.down"),
    ],
}


@pytest.mark.parametrize("name", MODEL_EDITS | HARMLESS_EDITS)
def test_the_signature_tells_another_model_from_another_source(name, tmp_path):
    fork = load_fork(tmp_path, (MODEL_EDITS | HARMLESS_EDITS)[name])
    for recipe in tg.RECIPES:
        given = {"preset": ["full", recipe]}
        checkpoint = {"source": fork.own_source(), "signature": fork.model_signature(fork.make_config(given))}
        assert checkpoint["signature"]
        assert is_own_model(checkpoint, make_config(given)) == (name in HARMLESS_EDITS), recipe
