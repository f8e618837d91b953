"""The copy pointer, the experts and the rest of pull requests 391 and 393, beyond what the reference files hold."""

import functools
import json
import lzma

import numpy as np
import pytest
import torch
from forks import load_fork
from support import (
    CPU,
    SHARED,
    STOCK,
    VOCAB,
    inputs_of,
    learnable_tokens,
    losses_of_every_id,
    needs_shared,
    opened_trainer,
    toy_config,
    toy_settings,
    write_shard,
)

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.run.settings import make_config
from tools.inference.pointing import logits_at

TOKENS = learnable_tokens(0, 65)
BLOCKS = ["pointer_block=4", "val_pointer_block=6"]  # of 8 and 12 tokens


def pointing_trainer(**settings):
    """With much of the softmax's mass on the gate at some positions, and little at others."""
    trainer = opened_trainer(toy_config(set=BLOCKS, **settings))
    trainer.model.head.data[trainer.config.vocab_size] *= 10
    return trainer


@torch.no_grad()
def predicted(trainer, tokens=TOKENS):
    """The log of p_t, (T, V), as the tools work it out. Also the states and the batch."""
    plan = tg.validation_plan(trainer.config, trainer.config.steps)
    batch, ngram_rows = inputs_of(trainer, tokens, plan)
    states = trainer.model(batch, plan, trainer.model.tables(plan, ngram_rows))
    logits = logits_at(trainer.model, states, batch, torch.arange(len(states)))
    return logits - trainer.model.logits(states).logsumexp(1, keepdim=True), states, batch


@torch.no_grad()
def test_the_mixture_sums_to_one_and_is_what_validation_charges():
    trainer = pointing_trainer(depth=4)
    model = trainer.model
    log_p, states, batch = predicted(trainer)
    alpha = model.logits(states).softmax(1)[:, VOCAB]
    assert alpha.min() < 0.01 and alpha.max() > 0.5

    charged = -losses_of_every_id(model, states, batch)
    not_the_gate = torch.arange(trainer.config.padded_vocab) != VOCAB
    torch.testing.assert_close(charged[:, not_the_gate].exp().sum(1), torch.ones(64), atol=1e-3, rtol=0)
    torch.testing.assert_close(log_p[:, not_the_gate], charged[:, not_the_gate], atol=1e-3, rtol=0)
    assert not log_p[:, VOCAB].exp().any()

    targets = batch.targets[0]._replace(copy_mass=model.pointer(states, batch.copy_inputs, model.kernels))
    fused = trainer.kernels.val_losses(model, states, targets)
    torch.testing.assert_close(fused, -log_p[range(64), TOKENS[1:]], atol=1e-3, rtol=0)


@pytest.mark.parametrize("loop", [{}, dict(loop_layers="1-8", loop_passes=3, loop_carry="restart")], ids=["", "wide"])
def test_no_later_token_changes_the_mixture(loop):
    trainer = pointing_trainer(**loop)
    log_p, _, _ = predicted(trainer)
    for cut in (1, 24, 45):
        other, _, _ = predicted(trainer, np.concatenate((TOKENS[:cut], (TOKENS[cut:] + 1) % VOCAB)))
        torch.testing.assert_close(other[:cut].exp(), log_p[:cut].exp(), atol=1e-5, rtol=1e-3)
        assert (other[cut] - log_p[cut]).abs().max() > 0.01


@pytest.mark.parametrize(("vocab", "padded"), [(127, 128), (128, 256), (50257, 50304), (50304, 50432)])
def test_the_padding_always_has_room_for_the_gate(vocab, padded):
    assert toy_config(vocab_size=vocab).padded_vocab == padded


def loss_and_gradients(trainer, kernels=None, module=tg):
    """Of two micro-batches in stage 1, where the head's gradient is sampled."""
    config, model = trainer.config, trainer.model.with_kernels(kernels or trainer.kernels)
    plan = module.plan_step(config, module.stage_starts(config)[1])
    micros = [module.unpacked(config, learnable_tokens(seed, 65)) for seed in (1, 2)]
    if plan.sampled_head_grad:
        micros = [micro._replace(head_grad_mask=module.head_grad_positions(64, i)) for i, micro in enumerate(micros)]
    work = trainer.loader.work(micros, plan, training=True)
    ngram_rows = trainer.optimizer.fetch_rows(work)
    model.zero_grad(set_to_none=False)
    loss = sum(model.loss(batch, plan, ngram_rows) for batch in work.batches)
    loss.backward()
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    return grads | {"loss": loss.detach()}


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert (got[name] - value).norm() <= 1e-3 * value.norm() + 1e-4, name


def test_fusing_micro_batches_changes_no_loss_and_no_gradient():
    """The balance term is heavy here, since that alone could be taken over both."""
    cells = [*BLOCKS, "balance_weight=10"]
    assert_close(*(loss_and_gradients(opened_trainer(toy_config(depth=4, set=cells, fuse=n))) for n in (2, 1)))


FORKS = {  # the edit, and what the log then says
    "mixture": (("clamp(min=1e-6)) + alpha * copied", "clamp(min=1e-6)) + alpha * copied**2"), "the fused validation"),
    "experts": (("F.relu(F.linear(x, up)).square()", "F.relu(F.linear(x, up))"), "a faster experts"),
    "copy_mass": (("(weights * right).sum(1), sink)", "(weights * right).sum(1) ** 2, sink)"), "a faster copy_mass"),
    "SampledHeadGrad": (("estimate = 4 * drawn[:, None]", "estimate = 2 * drawn[:, None]"), "the fused training"),
}


@pytest.mark.parametrize("name", FORKS)
def test_a_forks_edit_takes_effect_and_is_noted(name, tmp_path):
    edit, note = FORKS[name]
    fork = load_fork(tmp_path, [edit])
    kernels = fork.FastKernels(CPU, triton_experts=name == "experts", triton_pointer=name == "copy_mass")

    def trainer_in(module, kernels=None):
        trainer = opened_trainer(module.make_config(toy_settings(depth=3)), kernels, module=module)
        trainer.model.head.data[VOCAB] *= 10
        return trainer

    trainer = trainer_in(fork, kernels)
    assert f"not using {note}" in kernels.summary()
    got = loss_and_gradients(trainer, module=fork)
    assert_close(got, loss_and_gradients(trainer, fork.Kernels(), fork))
    assert relative_error([got["head"]], [loss_and_gradients(trainer_in(STOCK))["head"]]) > 0.005


@pytest.mark.parametrize(
    ("line", "clamp", "note"),
    [
        ("kernels.linear_qkv(x, weight)", ".clamp(-30, 30)", "the Triton QK-norm and RoPE"),
        ("F.relu(F.linear(x, up))", ".clamp(max=30)", "a faster experts"),
        ("torch.cat((scores, sink_scores[:, None]), 1)", ".clamp(max=30)", "a faster copy_mass"),
    ],
)
def test_a_forks_far_clamp_is_noticed(line, clamp, note, tmp_path):
    for module in (STOCK, load_fork(tmp_path, [(line, line + clamp)])):
        kernels = module.FastKernels(CPU, triton_qkv=True)
        kernels.adapt_to(module.GPT(module.make_config(toy_settings(depth=3))))
        assert (f"not using {note}" in kernels.summary()) == (module is not STOCK)


def test_a_prefix_weight_that_reaches_zero_within_a_stage_is_warmed_up():
    config = make_config({"preset": ["tiny"], "set": ["stages.1.prefix_weight=[0.2,0]"]})
    assert {bool(plan.prefix_weight) for plan in tg.kinds_of_step(config) if plan.stage == 1} == {True, False}


@pytest.mark.parametrize("cell", ["token_classes=false", "hashes.0.row_factors.0=5"])
def test_fine_tuning_keeps_the_hashes_that_trained_the_table(cell):
    with pytest.raises(tg.UsageError, match="the table's rows were trained with other"):
        make_config({"set": [cell]}, make_config({"preset": ["tiny"]}), new_run=True)


@functools.cache
def outcome(data, *cells):
    """The training losses of a few steps of stage 1, and the validation loss after them."""
    trainer = opened_trainer(toy_config(data=str(data), depth=3, val_tokens=256, set=list(cells)))
    for bank in trainer.optimizer.banks:
        bank.master.copy_(bank.weight)
    plans = [tg.plan_step(trainer.config, step) for step in (4, 5)]
    losses = [trainer.step(work, plan).item() for plan, work, _ in trainer.loader.training(plans, tg.Position())]
    return [*losses, trainer.validate(plans[1])["val_loss"]]


@pytest.mark.parametrize(
    ("cell", "first_change"),
    [
        ("pointer=false", 0), ("pointer_block=2", 0), ("val_pointer_block=2", 2),
        ("experts=0", 0), ("experts=3", 0), ("layers.5.experts=false", 0), ("layers.0.experts=true", 0),
        ("balance_weight=0", 0), ("anvil_rounds=6", 1), ("stages.1.sampled_head_grad=false", 2),
    ],
)  # fmt: skip
def test_each_cell_takes_effect_where_it_should(cell, first_change, data):
    stock, changed = outcome(data), outcome(data, cell)
    assert changed[:first_change] == stock[:first_change] and abs(changed[first_change] - stock[first_change]) > 1e-6


def test_switching_off_removes_the_parameters():
    names = " ".join(tg.GPT(toy_config(set=["pointer=false", "experts=0"])).state_dict())
    assert "pointer" not in names and "experts" not in names and "blocks.1.mlp.up" in names


@pytest.mark.parametrize(
    ("settings", "shared"), [({}, True), ({"set": ["token_classes=false"]}, False), ({"own_tokenizer": True}, False)]
)
def test_spellings_share_their_rows_only_with_gpt2s_classes(settings, shared):
    config = toy_config(vocab_size=50257, **settings)
    loader, plan = tg.Loader(config, tg.World(CPU)), tg.plan_step(config, 0)
    runs = [np.array(tg.load_tokenizer().encode(text)) for text in ("a the dog sat", "A The Dog SAT")]
    rows = [loader.work([tg.unpacked(config, run)], plan).route.wanted for run in runs]
    assert torch.equal(*rows) == shared


@needs_shared
@pytest.mark.slow
def test_each_of_eight_ranks_sends_and_receives_about_as_many_ngram_rows(tmp_path):
    """In a cycle of the largest steps, at full size. No table is built."""
    tokens = []
    with lzma.open(SHARED / "corpus" / "train.jsonl.xz") as lines:
        while len(tokens) < 1_600_000:
            tokens += [50256, *tg.load_tokenizer().encode_ordinary(json.loads(next(lines))["text"])]
    write_shard(tmp_path / "train.bin", tokens)
    config = make_config({"preset": ["full", "pr393"], "data": str(tmp_path)})
    packer = tg.Packer(config, tg.find_shards(config, "train"), tg.Position())
    cycle = [packer.step(tg.plan_step(config, step)) for step in range(600, 604)]
    loaders = [tg.Loader(config, tg.World(CPU, rank=rank, size=8)) for rank in range(8)]
    routes = [loader.route_cycle(cycle, tg.plan_step(config, 0), True)[0] for loader in loaders]
    assert np.array_equal([route.sent for route in routes], np.transpose([route.received for route in routes]))
    for counts in ([sum(route.sent) for route in routes], [sum(route.received) for route in routes]):
        assert max(counts) < 1.1 * min(counts), counts
