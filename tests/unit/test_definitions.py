"""Part I's definitions: the faster ways equal them, follow an edit of them, and a checkpoint knows them again."""

import pytest
import torch
from forks import DOCUMENTED, after, load_fork
from support import CPU, inputs_of, learnable_tokens, opened_trainer, toy_settings

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.run.checkpoints import is_own_model
from looped_nanogpt.run.settings import make_config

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
    trainer = opened_trainer(looped_config(tg, recipe))
    assert trainer.kernels.notes == [] and trainer.kernels.fused_train_loss and trainer.kernels.fused_val_loss
    expected = states_and_gradients(tg, trainer, tg.Kernels())
    assert [name for name, value in expected.items() if not value.any()] == ["embed"]  # still tied
    assert "loop.gate" in expected and ("ngram_rows" in expected) == (recipe != "record88")
    assert_same(states_and_gradients(tg, trainer, trainer.kernels), expected)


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
        stock, config = opened_trainer(looped_config(tg, recipe, depth=3)), looped_config(fork, recipe, depth=3)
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
