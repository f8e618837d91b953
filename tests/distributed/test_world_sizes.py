"""Any number of ranks trains the same model, and takes up any other number's checkpoints."""

import json

import pytest
import torch
from process_support import weights_of
from support import LOOPED_88, config_88, run, toy_flags, val_losses

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.start import full_run
from tools.runs.logs import read_log

RECURRENT = dict(
    preset=["record88", "recurrent"], loop_passes=4, loop_min_passes=1, loop_gate="gru", loop_norm="rms",
    long_documents="cut",
)  # fmt: skip
NGRAM = LOOPED_88 | dict(set="table=ngram")
LOOPED_92 = dict(preset="record92", candidates=(32, 48, 96), loop_passes=2)
# The embedding's shards then have other rows than the head's, whose optimizer state it takes over.
OWN_EMBEDDING = 'groups.embed={"members": "embed", "optimizer": "adam", "betas": [0.5, 0.95], "sparse": true}'
SPARSE_EMBEDDING = LOOPED_92 | dict(
    set=["groups.head.members=head", OWN_EMBEDDING, "groups.ngram.slows=false", "groups.value_embed.slows=false"]
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        (RECURRENT, [1, 2, 3]),
        (NGRAM | {"depth": 3}, [3]),
        (LOOPED_92 | {"depth": 3}, [2]),
        (SPARSE_EMBEDDING | {"depth": 3}, [3]),
    ],
    ids=["recurrent", "Muon and an n-gram table", "record92 with the loop", "a sparse embedding"],
)
def test_world_sizes_agree(settings, sizes, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, repeat_data=True, **settings)
    assert full_run([*flags, "--run-id", "alone"]) == 0
    expected = val_losses(tmp_path / "alone.txt")
    assert tg.untie_step(config_88()) < 8 and expected[12] < expected[8] < expected[0] - 0.1
    for ranks in sizes:
        run("train_gpt.py", *flags, "--run-id", ranks, ranks=ranks)
        assert val_losses(tmp_path / f"{ranks}.txt") == pytest.approx(expected, abs=1e-3)


# The tables are updated after steps 2, 4, 8, 12 and 16, and the averages cover the last 8. Neither 2 nor 3 ranks
# divide the n-gram table's rows.
DEFAULT = dict(
    candidates=(32, 48, 96), steps=18, slow_tables_from=4, long_average_steps=8, val_every=5,
    short_average_steps=8, long_documents="cut", repeat_data=True, checkpoint_every=7, ngram_rows=1007,
)  # fmt: skip


@pytest.fixture(scope="module")
def on_two_ranks(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    run("train_gpt.py", *toy_flags(data=data, out=out, run_id="two", **DEFAULT), ranks=2)
    return out / "two"


@pytest.fixture(scope="module")
def on_three_ranks(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("three")
    run("train_gpt.py", *toy_flags(data=data, out=out, run_id="three", **DEFAULT), ranks=3)
    return out / "three"


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    assert full_run(toy_flags(data=data, out=out, run_id="one", **DEFAULT)) == 0
    return out / "one"


@pytest.mark.parametrize("fixture", ["on_two_ranks", pytest.param("on_three_ranks", marks=pytest.mark.slow)])
def test_the_defaults_world_sizes_agree_and_resume_each_others_checkpoints(fixture, alone, request, tmp_path):
    on_several = request.getfixturevalue(fixture)
    expected = val_losses(alone.with_suffix(".txt"))
    assert expected[18] < expected[10] < expected[0] - 0.1
    assert val_losses(on_several.with_suffix(".txt")) == pytest.approx(expected, abs=1e-3)

    for step in (7, 14):  # both in a cycle, and the second in the averaging too
        saved = on_several / f"step_{step:06d}.pt"
        assert all("ngram.table" in pending for pending in read_checkpoint(saved)["pending"])
        assert full_run(["--resume", str(saved), "--out", str(tmp_path), "--run-id", f"from{step}"]) == 0
        assert val_losses(tmp_path / f"from{step}.txt")[18] == pytest.approx(expected[18], abs=1e-3)
        table = weights_of(alone)["ngram.table"]
        assert relative_error([weights_of(tmp_path / f"from{step}")["ngram.table"]], [table]) < 0.01

    # The table is in the file, but not in what torch.save was given.
    assert "ngram.table" not in torch.load(saved, weights_only=True)["weights"] and table.shape == (1007, 8)


@pytest.mark.slow
def test_the_default_resumes_exactly_on_as_many_ranks(on_two_ranks, tmp_path):
    run("train_gpt.py", "--resume", on_two_ranks / "step_000014.pt", "--out", tmp_path, "--run-id", "again", ranks=2)
    torch.testing.assert_close(weights_of(tmp_path / "again"), weights_of(on_two_ranks), atol=0, rtol=0)


def test_the_norms_are_those_of_the_gradients_and_updates_on_any_number_of_ranks(data, tmp_path, monkeypatch):
    flags = toy_flags(data=data, out=tmp_path, depth=2, steps=4, metrics_every=1, **NGRAM)
    step, expected = tg.Optimizer.step, {}

    def watched_step(optimizer, plan):
        named = {name: p for bank in optimizer.banks for name, p in bank.parameters.items()}
        before = {name: p.detach().clone() for name, p in named.items()}
        grads = {name: p.grad.clone() for name, p in named.items() if name != "ngram.table"}
        grads["ngram.table"] = optimizer.rows.rows_grad().clone()
        step(optimizer, plan)
        for group in ("attention", "down", "keep", "value_embed", "ngram"):
            members = [name for name in named if tg.matching_groups(name, tg.RECORD_88.groups) == [group]]
            expected[f"grad_norm/{group}"] = torch.cat([grads[name].flatten() for name in members]).norm().item() / 8
            changes = [(named[name] - before[name]).flatten() for name in members]
            expected[f"update_norm/{group}"] = torch.cat(changes).norm().item()
        expected["lr/down"] = 0.023 * plan.lr * 2

    monkeypatch.setattr(tg.Optimizer, "step", watched_step)
    assert full_run([*flags, "--run-id", "one"]) == 0
    run("train_gpt.py", *flags, "--run-id", "two", ranks=2)
    for name in ("one", "two"):
        rows = [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        assert {key: rows[4][key] for key in expected} == pytest.approx(expected, rel=2e-3)
        assert "grad_norm/up" in rows[3] and "grad_norm/keep" not in rows[3]  # Adam has not run on that step


FAULTY = """
import sys, train_gpt as tg
from looped_nanogpt.run.trainer import FastTrainer
step = FastTrainer.step
def faulty(self, work, plan):
    loss = step(self, work, plan)
    return loss * (float("inf") if (plan.step, self.world.rank + 1) == (4, self.world.size) else 1)
FastTrainer.step = faulty
sys.exit(tg.main())
"""


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_non_finite_loss_on_one_rank_stops_all_and_spares_the_checkpoints(ranks, data, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, checkpoint_every=3, val_every=0)
    errors = run(tmp_path / "faulty.py", *flags, ranks=ranks, status=1).stderr
    assert "error: non-finite training loss (inf) at step 5" in errors
    assert [(found.status, found.last_step) for found in read_log(tmp_path / "x.txt")] == [("diverged", 6)]
    assert [path.name for path in (tmp_path / "x").glob("*.pt")] == ["step_000003.pt"]
