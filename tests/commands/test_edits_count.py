"""An edit counts where a reader would make it: with the package, and with --alone."""

import functools
import sys

import pytest
import torch
from forks import BUFFERS, after, load_fork, write_fork
from support import ROOT, run, toy_flags, val_losses

from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint, saved_config
from looped_nanogpt.run.data import scheduled_tokens

MODES = {"checkout": [], "alone": ["--alone"]}
in_both_modes = pytest.mark.parametrize("mode", MODES)


def short_run(data, out, mode, **settings):
    """The flags of a run that names no recipe. Its micro-batches have 512 tokens or more."""
    short = dict(depth=3, steps=6, step_tokens=1024, micro_batches=2, val_every=0, val_tokens=512, val_micro_tokens=512)
    return [*toy_flags(data=data, out=out, run_id=mode, repeat_data=True, **short | settings), *MODES[mode]]


def losses_of(edits, flags, out, mode):
    """Of a fork's command, in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["fork.py", *map(str, flags)])
        patch.setattr(sys, "path", list(sys.path))
        assert load_fork(out, edits).main() == 0
    log = out / f"{mode}.txt"
    assert ("\nAlone, without the package" in log.read_text()) == (mode == "alone")
    return val_losses(log)


@pytest.fixture(scope="module")
def stock_losses(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("stock")
    return functools.cache(lambda mode: losses_of([], short_run(data, out, mode), out, mode))


DEFAULTS = {
    "cooldown_frac": ("cooldown_frac: float = setting(0.8,", "cooldown_frac: float = setting(0.1,"),
    "muon_weight_decay": ("muon_weight_decay: float = setting(2.25,", "muon_weight_decay: float = setting(200.0,"),
    "attention_scale": (" attention_scale: float = setting(0.085,", " attention_scale: float = setting(2.0,"),
    "duration": ("duration=280,", "duration=2800,"),
}


@in_both_modes
@pytest.mark.parametrize("name", DEFAULTS)
def test_an_edited_default_changes_a_run_that_names_no_recipe(name, mode, data, stock_losses, tmp_path):
    losses = losses_of([DEFAULTS[name]], short_run(data, tmp_path, mode), tmp_path, mode)
    assert losses[6] != stock_losses(mode)[6]


@in_both_modes
@pytest.mark.parametrize(("size", "steps"), [("full", 5), ("tiny", 35)])
def test_edited_steps_set_the_runs_length(size, steps, mode, data, tmp_path):
    """The tiny size takes a seventh of them."""
    flags = short_run(data, tmp_path, mode, preset=size, step_tokens=128)
    at = flags.index("--steps")
    del flags[at : at + 2]
    edit = "steps: int = setting(1053,", f"steps: int = setting({steps},"
    assert list(losses_of([edit], flags, tmp_path, mode)) == [0, 5]


RARE_CASES = {  # the edit, and what the package then says
    "attention from position 256 on": (
        (
            "            return torch.cat(outputs)\n",
            "            y = torch.cat(outputs)\n            return torch.cat((y[:256], 30 * y[256:]))\n",
        ),
        "not using a faster attention (Kernels.attention has changed)",
    ),
    "a weight on one token": (
        after(
            "    cross_entropies = log_z - logits.gather(1, ids)\n", "    weights = weights * (1 + 99 * (ids == 38))\n"
        ),
        "not using the fused training loss (lm_loss has changed)",
    ),
}


@pytest.mark.parametrize("name", RARE_CASES)
def test_an_edit_for_a_rare_case_changes_the_loss_alike_in_both(name, data, stock_losses, tmp_path):
    edit, note = RARE_CASES[name]
    script = write_fork(tmp_path, [edit])
    printed = {mode: run(script, *short_run(data, tmp_path, mode)).stdout for mode in MODES}
    assert note in printed["checkout"] and "Alone, without the package" in printed["alone"]
    losses = {mode: val_losses(tmp_path / f"{mode}.txt") for mode in MODES}
    assert losses["alone"] == pytest.approx(losses["checkout"], abs=1e-3)
    for mode in MODES:
        assert abs(losses[mode][6] - stock_losses(mode)[6]) > 0.01


BIAS = "blocks.1.experts.bias"


def saved(folder):
    return read_checkpoint(find_checkpoint(folder))


@in_both_modes
def test_a_buffer_is_saved_as_the_steps_leave_it_and_fine_tuning_starts_from_it(mode, data, tmp_path):
    losses = losses_of(BUFFERS, short_run(data, tmp_path, mode), tmp_path, mode)
    (buffers,) = saved(tmp_path / mode)["buffers"]
    tokens = scheduled_tokens(saved_config(find_checkpoint(tmp_path / mode)))
    assert set(buffers) == {BIAS, "tokens_seen"} and buffers[BIAS].any()
    assert buffers["tokens_seen"] == tokens  # none of warm-up's

    (out := tmp_path / "tuned").mkdir()
    flags = ["--init-from", tmp_path / mode, "--data", data, "--out", out, "--run-id", "checkout", "--steps", 4]
    assert losses_of(BUFFERS, flags, out, "checkout")[0] == pytest.approx(losses[6], abs=1e-4)
    (tuned,) = saved(out / "checkout")["buffers"]
    assert tuned["tokens_seen"] == tokens + scheduled_tokens(saved_config(find_checkpoint(out / "checkout")))


def test_a_buffer_that_differs_between_two_ranks_is_named_and_resumes_to_the_same_bits(data, tmp_path):
    script = write_fork(tmp_path, BUFFERS)
    printed = run(script, *short_run(data, tmp_path, "checkout", checkpoint_every=3), ranks=2).stdout
    assert f"warning: the buffer {BIAS} differs between the ranks" in printed and "buffer tokens_seen" not in printed
    unbroken = saved(tmp_path / "checkout")
    first, second = unbroken["buffers"]
    assert not torch.equal(first[BIAS], second[BIAS])

    run(script, "--resume", tmp_path / "checkout" / "step_000003.pt", "--run-id", "resumed", ranks=2)
    resumed = saved(tmp_path / "resumed")
    for part in ("weights", "buffers"):
        torch.testing.assert_close(resumed[part], unbroken[part], atol=0, rtol=0)


def test_a_fork_that_has_bound_the_package_to_the_stock_script_stops(data, tmp_path):
    early_import = after("from torch import Tensor, nn\n", "from looped_nanogpt.common import relative_error\n")
    script = write_fork(tmp_path, [early_import])
    (line,) = run(script, *short_run(data, tmp_path, "checkout"), status=1).stderr.splitlines()
    assert f"is already built on {ROOT / 'train_gpt.py'}" in line
