"""Real runs: the log, world sizes, compilation."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest
import torch
from support import ENV, ROOT, command, refusal, run, toy_config, toy_flags, val_losses

import train_gpt as tg

FAST = dict(preset="fast", ngram=True, average_weights=True, candidates=(32, 48, 96), loop_passes=2, loop_gate="add")
RECURRENT = dict(preset="recurrent", loop_passes=4, loop_min_passes=1, loop_gate="gru", loop_norm="rms")


def test_the_log_has_the_records_form(text_run):
    source, header, body = text_run.with_suffix(".txt").read_text().split("\n" + "=" * 100 + "\n")
    assert source + "\n" == (ROOT / "train_gpt.py").read_text()
    for start in (
        "Running Python 3",
        "Running PyTorch 2",
        "Hardware: 1 x CPU",
        "Command: python train_gpt.py --",
        "Kernels: ",
    ):
        assert any(line.startswith(start) for line in header.splitlines()), start
    assert json.loads(re.search("^Settings: (.*)", header, re.MULTILINE)[1])["steps"] == 6
    form = r"step:(\d)/6( val_loss:\d+\.\d{4})? train_time:\d+ms step_avg:\d+\.\d\dms"
    steps = [re.fullmatch(form, line) for line in body.splitlines() if line.startswith("step:")]
    assert [(int(m[1]), bool(m[2])) for m in steps] == [(0, True), *((i, False) for i in range(1, 7)), (6, True)]
    assert re.fullmatch(r"peak memory allocated: \d+ MiB reserved: \d+ MiB", body.splitlines()[-1])
    gauges = re.findall(r"^ +train_loss:(\S+) gate_mean:(\S+) gate_max:(\S+) smear:(\S+)$", body, re.MULTILINE)
    (_, *start), (_, mean, largest, smear) = ([float(x) for x in line] for line in gauges)
    assert start == [0, 0, 0]
    assert 0 < mean < largest and smear != 0  # a real run moves theta


@pytest.mark.parametrize("settings", [{"long_documents": "cut"} | RECURRENT, FAST], ids=["recurrent", "fast"])
def test_world_sizes_agree(settings, data, tmp_path):
    losses = []
    for ranks in (1, 2, 3):
        run(
            "train_gpt.py", *toy_flags(data=data, out=tmp_path, run_id=ranks, repeat_data=True, **settings), ranks=ranks
        )
        losses.append(val_losses(tmp_path / f"{ranks}.txt"))
    assert tg.untie_step(toy_config()) < 8 and losses[0][12] < losses[0][8] < losses[0][0] - 0.1
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    assert losses[2] == pytest.approx(losses[0], abs=1e-3)


def test_compiled_equals_eager_and_nothing_compiles_after_warm_up(data, tmp_path, monkeypatch):
    settings = FAST | dict(data=data, out=tmp_path, depth=4, loop_start=0.5, micro_batches=6, fuse=4)
    settings |= dict(loop_min_passes=1, loop_backprop=1)
    assert tg.run(toy_flags(run_id="eager", **settings)) == 0
    train = tg.train

    def train_without_compiling(*args):
        with torch.compiler.set_stance("fail_on_recompile"):
            return train(*args)

    monkeypatch.setattr(tg, "train", train_without_compiling)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    assert tg.run(toy_flags(run_id="compiled", compile=True, **settings)) == 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 8
    assert val_losses(tmp_path / "compiled.txt") == pytest.approx(val_losses(tmp_path / "eager.txt"), abs=1e-3)


def test_warm_up_leaves_no_trace(data):
    config = toy_config(data=str(data), **FAST | {"preset": ["fast"]})
    world, kernels = tg.World(torch.device("cpu")), tg.Kernels(torch.device("cpu"))
    cold, warm = (tg.Trainer(config, world, kernels, tg.prefix_table(config)) for _ in range(2))
    warm.warm_up()
    torch.testing.assert_close(*(tg.export_state(t.optimizer, world) for t in (cold, warm)), atol=0, rtol=0)


def test_averaging_moves_toward_the_average_and_keeps_each_norm(data, tmp_path):
    weights = {}
    for name, averaged in (("plain", False), ("averaged", True)):
        flags = toy_flags(data=data, out=tmp_path, run_id=name, depth=3, steps=24, average_weights=averaged)
        assert tg.run(flags) == 0
        checkpoint = tg.read_checkpoint(tmp_path / name / "step_000024.pt")
        weights[name] = checkpoint["weights"]
    for name in ("head", "blocks.1.mlp.up"):
        last = weights["plain"][name]
        expected = last.lerp(checkpoint["optimizer"][name]["average"].view_as(last), 0.55)
        assert not torch.allclose(expected, last, atol=1e-4)
        torch.testing.assert_close(weights["averaged"][name], expected * last.norm() / expected.norm())


def test_the_ngram_table_changes_only_the_rows_that_were_read(data, tmp_path):
    assert tg.run(toy_flags(data=data, out=tmp_path, run_id="x", depth=2, ngram=True, ngram_rows=100_000)) == 0
    config, checkpoint = (
        toy_config(data=str(data), ngram=True, ngram_rows=100_000),
        tg.read_checkpoint(tmp_path / "x/step_000012.pt"),
    )
    packer, read = tg.Packer(config, tg.find_shards(config, "train"), tg.Position()), set()
    for plan in (tg.plan_step(config, step) for step in range(12)):
        for count in plan.micro_tokens:
            read.update(tg.hash_tokens(config, packer.micro_batch(count, plan).inputs)[0].ravel().tolist())
    assert set(checkpoint["weights"]["ngram.table"].any(1).nonzero()[:, 0].tolist()) == read
    assert {key: state.numel() for key, state in checkpoint["optimizer"]["ngram.table"].items()} == {
        "variance": 100_000
    }


def test_a_terminal_gets_a_progress_bar(data, tmp_path):
    reader, writer = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=writer, check=True)
    child = subprocess.Popen(command("train_gpt.py", *toy_flags(data=data, out=tmp_path)), stdout=writer, env=ENV)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other end has closed
        while more := os.read(reader, 4096):
            shown += more
    assert child.wait() == 0
    assert re.search(rb"<\d\d:\d\d, [\d.]+k? tokens/s", shown)
    assert b"step:12/12 val_loss:" in shown and b"step:12/12 train_time:" not in shown


def test_a_new_run_never_overwrites_an_old_one(data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path, run_id="same", depth=2)
    assert tg.run(flags) == 0
    log = (tmp_path / "same.txt").read_bytes()
    assert "same.txt belongs to an earlier run" in refusal(tg.main, monkeypatch, capsys, *flags)
    assert (tmp_path / "same.txt").read_bytes() == log
    (tmp_path / "same.txt").unlink()
    assert "step_000012.pt belongs to an earlier run" in refusal(tg.main, monkeypatch, capsys, *flags)
