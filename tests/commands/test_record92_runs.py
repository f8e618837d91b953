"""Record 92 under torchrun: the sharded table, the sparse exchange, and checkpoints in the middle of a cycle."""

import pytest
import torch
from support import run, toy_flags, val_losses

import train_gpt as tg

# The tables are updated after steps 2, 4, 8, 12 and 16, and the averages cover the last 8.
SETTINGS = dict(
    preset="record92", candidates=(32, 48, 96), steps=18, slow_tables_from=4, long_average_steps=8, val_every=5,
    short_average_steps=8, long_documents="cut", repeat_data=True, checkpoint_every=7, ngram_rows=1006,
)  # fmt: skip


def weights_of(folder):
    return tg.read_checkpoint(tg.find_checkpoint(folder))["weights"]


@pytest.fixture(scope="module")
def on_two_ranks(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    run("train_gpt.py", *toy_flags(data=data, out=out, run_id="two", **SETTINGS), ranks=2)
    return out / "two"


def test_world_sizes_agree_and_resume_each_others_checkpoints(on_two_ranks, data, tmp_path):
    expected = val_losses(on_two_ranks.with_suffix(".txt"))
    assert expected[18] < expected[10] < expected[0] - 0.1
    assert tg.run(toy_flags(data=data, out=tmp_path, run_id="one", **SETTINGS)) == 0
    run("train_gpt.py", *toy_flags(data=data, out=tmp_path, run_id="three", **SETTINGS), ranks=3)
    for name in ("one", "three"):
        assert val_losses(tmp_path / f"{name}.txt") == pytest.approx(expected, abs=1e-3)

    for step in (7, 14):  # both in a cycle, and the second in the averaging too
        saved = tmp_path / "three" / f"step_{step:06d}.pt"
        assert all("ngram.table" in pending for pending in tg.read_checkpoint(saved)["pending"])
        assert tg.run(["--resume", str(saved), "--run-id", f"from{step}"]) == 0
        assert val_losses(tmp_path / f"from{step}.txt")[18] == pytest.approx(expected[18], abs=1e-3)
        table = weights_of(on_two_ranks)["ngram.table"]
        assert tg._relative_error([weights_of(tmp_path / f"from{step}")["ngram.table"]], [table]) < 0.01

    # The table is in the file, but not in what torch.save was given.
    assert "ngram.table" not in torch.load(saved, weights_only=True)["weights"] and table.shape == (1006, 8)

    run("train_gpt.py", "--resume", on_two_ranks / "step_000014.pt", "--out", tmp_path, "--run-id", "again", ranks=2)
    torch.testing.assert_close(weights_of(tmp_path / "again"), weights_of(on_two_ranks), atol=0, rtol=0)


def test_fp8_ends_near_bfloat16(data, tmp_path):
    settings = SETTINGS | dict(data=data, out=tmp_path, depth=4, steps=30, val_every=0, checkpoint_every=0)
    for precision in ("bf16", "fp8"):
        assert tg.run(toy_flags(run_id=precision, precision=precision, **settings)) == 0
    plain, fp8 = (val_losses(tmp_path / f"{name}.txt") for name in ("bf16", "fp8"))
    assert plain[30] < plain[0] - 0.5 and abs(fp8[30] - plain[30]) < 0.03
    assert tg.read_checkpoint(tg.find_checkpoint(tmp_path / "fp8"))["fp8_scales"]
