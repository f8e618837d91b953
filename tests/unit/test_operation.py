"""What the clock counts, how long ranks wait, and what a save refuses or clears away."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from support import CPU, NO_LOG, config_of, toy_config, toy_flags, trainer_of

import train_gpt as tg
from looped_nanogpt.run import hooks, start
from looped_nanogpt.run.checkpoints import list_checkpoints, read_checkpoint
from looped_nanogpt.run.log import RunLog
from looped_nanogpt.run.start import full_run
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.optimizer import FastOptimizer

TABLES = ["bigram", "ngram"]


class FakeTime:
    """Takes the place of the trainer's `time`. It moves only when a function that has a cost is called."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.now = 0
        self.calls = Counter()
        monkeypatch.setattr(tg, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def charge(self, owner, name, seconds):
        function = getattr(owner, name)

        def slow(*args, **named):
            self.now += seconds
            self.calls[name] += 1
            return function(*args, **named)

        self.monkeypatch.setattr(owner, name, slow)


def short_run(data, out, table="bigram", **settings):
    """Four steps, with validations of two micro-batches after none, two and four of them."""
    short = dict(preset="record88", depth=2, steps=4, val_every=2, val_tokens=512, set=f"table={table}")
    return toy_flags(data=data, out=out, run_id="x", **short | settings)


@pytest.mark.parametrize("table", TABLES)
def test_the_clock_counts_what_the_records_count(table, data, tmp_path, monkeypatch):
    time = FakeTime(monkeypatch)
    time.charge(FastTrainer, "step", 1)
    time.charge(FastOptimizer, "fetch_rows", 10)
    time.charge(tg, "prefix_table", 1000)
    time.charge(start, "prefix_table", 1000)
    off_the_clock = [
        (tg.World, "barrier"),
        (FastKernels, "val_losses"),
        (FastTrainer, "warm_up"),
        (hooks, "save_checkpoint"),
    ]
    for owner, name in off_the_clock:
        time.charge(owner, name, 100_000)

    assert full_run(short_run(data, tmp_path, table, checkpoint_every=2)) == 0
    assert all(time.calls[name] for _, name in off_the_clock)
    rows = [json.loads(line) for line in (tmp_path / "x" / "metrics.jsonl").read_text().splitlines()]
    last_validations_rows = 2 * 10 if table == "ngram" else 0
    assert [row["train_time"] for row in rows] == [0, 1000 + 2 * 11, 1000 + 4 * 11 + last_validations_rows]


def test_the_last_validations_batches_are_made_during_training_and_on_the_clock(data, tmp_path, monkeypatch):
    time, made_by = FakeTime(monkeypatch), []
    make_round = tg.Loader._validation_round

    def slow_round(loader, runs, plan):
        if plan.step == 4 and time.calls["step"]:
            made_by.append(time.calls["step"])
            time.now += 1000
        return make_round(loader, runs, plan)

    time.charge(FastTrainer, "step", 1)
    monkeypatch.setattr(tg.Loader, "_validation_round", slow_round)
    assert full_run(short_run(data, tmp_path, "ngram", checkpoint_every=3)) == 0
    assert made_by == [3, 4]  # a CPU makes one round ahead
    seconds = [read_checkpoint(path)["progress"]["seconds"] for path in list_checkpoints(tmp_path / "x")]
    assert seconds == [3 + 1000, 4 + 1000]  # the last is written before its validation, which a resumed run repeats
    last_row = json.loads((tmp_path / "x" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_row["train_time"] == 4 + 2000


def test_a_resumed_run_is_not_charged_for_the_prefix_table_again(data, tmp_path, monkeypatch):
    time = FakeTime(monkeypatch)
    time.charge(FastTrainer, "step", 1)
    time.charge(tg, "prefix_table", 1000)
    time.charge(start, "prefix_table", 1000)
    assert full_run(short_run(data, tmp_path, checkpoint_every=2)) == 0
    assert full_run(["--resume", str(tmp_path / "x" / "step_000002.pt"), "--run-id", "y"]) == 0
    assert read_checkpoint(tmp_path / "y" / "step_000004.pt")["progress"]["seconds"] == 1000 + 4


def test_the_clock_starts_only_when_all_ranks_have_come(monkeypatch):
    time, progress = FakeTime(monkeypatch), tg.Progress(seconds=5)
    monkeypatch.setattr(tg.dist, "all_reduce", lambda x: None)
    time.charge(tg.dist, "all_reduce", 100)  # the wait for the slowest rank
    time.charge(tg.World, "synchronize", 10)  # and that for the device
    clock = tg.Clock(tg.World(CPU, 0, 2, connected=True), progress)
    clock.start()
    assert (time.now, clock.read()) == (110, 5)
    clock.stop()
    assert progress.seconds == 15


@pytest.mark.parametrize(
    ("line", "table_bytes"),
    [
        ("--preset full --preset record88", 0),
        ("--preset full --preset record92", 84_602_880 * 768 * 2),
        ("--preset full --preset record92 --no-bigram", 0),
        ("--preset full --preset record88 --set table=ngram", 21_000_000 * 192 * 2),
    ],
)
def test_ranks_wait_half_an_hour_and_for_the_table_on_a_slow_disk(line, table_bytes):
    assert tg.patience(config_of(line)) == pytest.approx(30 * 60 + table_bytes / 25e6, abs=1)


def test_the_process_group_gets_that_patience(monkeypatch):
    timeouts = []

    def rendezvous(url, timeout):
        timeouts.append(timeout)
        yield tg.dist.HashStore(), 0, 2

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(tg.dist, "rendezvous", rendezvous)
    monkeypatch.setattr(tg.dist, "init_process_group", lambda backend, timeout, **named: timeouts.append(timeout))
    monkeypatch.setattr(tg.dist, "destroy_process_group", lambda: None)
    with tg.join_world(config_of("--preset full --preset record92")):
        assert [timeout.total_seconds() for timeout in timeouts] == [6998, 6998]


def test_what_a_killed_save_has_left_is_removed_at_the_start(data, tmp_path):
    (tmp_path / "x").mkdir()
    (partial := tmp_path / "x" / "partial.tmp").write_bytes(b"half of a checkpoint")
    assert full_run(short_run(data, tmp_path, checkpoint_at_end=False)) == 0  # a save would replace it anyway
    assert not partial.exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["ngram.table", "head"])
def test_weights_that_are_not_finite_are_never_saved(name, value, tmp_path):
    trainer = trainer_of(toy_config(preset=["record92"], depth=2, out=str(tmp_path), run_id="x"))
    trainer.model.get_parameter(name).data[-1, 3] = value  # no loss would show it while that row is not read
    with pytest.raises(tg.UsageError, match="the weights are not finite after step 2; nothing was saved"):
        tg.save_checkpoint(trainer, NO_LOG, tg.Progress(step=2), tg.Position())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("size", "lines"), [(9e9, []), (130e9, ["writing 121 GiB, which takes 11 minutes at 200 MB/s"])]
)
def test_a_large_checkpoint_is_announced(size, lines, monkeypatch):
    monkeypatch.setattr("looped_nanogpt.run.log.checkpoint_bytes", lambda optimizer: size)
    log, written = RunLog(toy_config(), tg.World(CPU)), []
    log.line = written.append
    log.announce_checkpoint(optimizer=None)
    assert written == lines


def test_other_micro_batches_with_a_sampled_softmax_get_a_warning(data, tmp_path):
    assert full_run(short_run(data, tmp_path, "ngram", preset="record92", micro_batches=4, ngram_rows=1001)) == 0
    assert "\nwarning: each micro-batch has its own sampled softmax" in (tmp_path / "x.txt").read_text()


@pytest.mark.parametrize(
    ("release", "wanted"), [("6.8.0-generic", True), ("5.15.167.4-microsoft-standard-WSL2", False)]
)
def test_expandable_segments_stay_off_under_wsl(release, wanted, monkeypatch):
    monkeypatch.setattr(tg.os, "environ", {})
    monkeypatch.setattr(tg.platform, "release", lambda: release)
    for name, result in dict(is_available=True, device_count=1, set_device=None).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    with tg.join_world(tg.Config()):
        assert ("PYTORCH_ALLOC_CONF" in tg.os.environ) == wanted
