"""Real runs: the log, compilation, and what the recipes do to the weights."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest
import torch
from support import ENV, ROOT, command, refusal, toy_config, toy_flags, trainer_of, val_losses

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint, saved_config
from looped_nanogpt.run.resume import pending_grads
from looped_nanogpt.run.start import full_run

RECORD92 = dict(preset="record92", candidates=(32, 48, 96), depth=3)


def test_the_log_has_the_records_form(text_run):
    source, header, body = text_run.with_suffix(".txt").read_text().split("\n" + "=" * 100 + "\n")
    script, *package = re.split(r"^# ==== (.*)\n", source + "\n", flags=re.MULTILINE)
    assert script == (ROOT / "train_gpt.py").read_text()
    files = {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / "looped_nanogpt").rglob("*.py")}
    assert dict(zip(package[::2], package[1::2], strict=True)) == files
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


@pytest.mark.slow
def test_compiled_equals_eager_and_nothing_compiles_after_warm_up(data, tmp_path, monkeypatch):
    settings = dict(data=data, out=tmp_path, candidates=(32, 48, 96), depth=3, loop_start=0.5, micro_batches=6, fuse=4)
    settings |= dict(loop_min_passes=1, loop_backprop=1)
    assert full_run(toy_flags(run_id="eager", **settings)) == 0

    def train_without_compiling(*args):
        with torch.compiler.set_stance("fail_on_recompile"):
            return tg.train(*args)

    monkeypatch.setattr("looped_nanogpt.run.start.train", train_without_compiling)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    assert full_run(toy_flags(run_id="compiled", compile=True, c_kernels=False, **settings)) == 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 8
    assert val_losses(tmp_path / "compiled.txt") == pytest.approx(val_losses(tmp_path / "eager.txt"), abs=1e-3)


@pytest.mark.parametrize("preset", ["record88", "pr393"])
def test_warm_up_leaves_no_trace(preset, data):
    sampled = {"candidates": (32, 48, 96)} if preset == "pr393" else {}
    config = toy_config(data=str(data), preset=[preset], loop_passes=2, **sampled)
    cold, warm = trainer_of(config), trainer_of(config)
    warm.warm_up()
    torch.testing.assert_close(*(tg.export_state(t.optimizer, t.world) for t in (cold, warm)), atol=0, rtol=0)
    assert pending_grads(warm.optimizer) == {}


def test_averaging_moves_toward_the_averages_and_keeps_the_norms(data, tmp_path):
    checkpoints = []
    for name, averaged in (("plain", False), ("blended", True)):
        flags = toy_flags(data=data, out=tmp_path, run_id=name, val_every=0, average_weights=averaged, **RECORD92)
        assert full_run(flags) == 0
        checkpoints.append(read_checkpoint(tmp_path / name / "step_000012.pt"))
    plain, blended = (checkpoint["weights"] for checkpoint in checkpoints)
    state = checkpoints[1]["optimizer"]

    def joined(tensors, names):
        return torch.cat([tensors[name].flatten() for name in names])

    mlp = [name for name in plain if name.endswith(("mlp.up", "mlp.down"))]
    for names, shares in ((["head"], {"long": 0.65}), (mlp, {"long_fourths": 0.3493, "short_fourths": 0.6507})):
        last = expected = joined(plain, names)
        for average, share in shares.items():
            expected = expected + share * (joined({name: state[name][average] for name in names}, names) - last)
        assert not torch.allclose(expected, last, atol=1e-4)
        torch.testing.assert_close(joined(blended, names), expected * last.norm() / expected.norm())


def test_the_ngram_table_changes_only_the_rows_that_were_read(data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, ngram_rows=100_000)
    assert full_run(flags) == 0
    path = tmp_path / "x" / "step_000012.pt"
    config, checkpoint = saved_config(path), read_checkpoint(path)
    packer, read = tg.Packer(config, tg.find_shards(config, "train"), tg.Position()), set()
    for step in range(12):
        for micro_batch in packer.step(tg.plan_step(config, step)):
            read.update(tg.hash_tokens(config, micro_batch.inputs)[0].ravel().tolist())
    assert set(checkpoint["weights"]["ngram.table"].any(1).nonzero()[:, 0].tolist()) == read
    sizes = {key: state.numel() for key, state in checkpoint["optimizer"]["ngram.table"].items()}
    assert sizes == {"variance": 100_000, "age": 100_000}  # two numbers a row


def test_fp8_ends_near_bfloat16(data, tmp_path):
    settings = RECORD92 | dict(data=data, out=tmp_path, depth=4, steps=30, val_every=0, repeat_data=True)
    settings |= dict(slow_tables_from=4, long_documents="cut", ngram_rows=1006)
    for precision in ("bf16", "fp8"):
        assert full_run(toy_flags(run_id=precision, precision=precision, **settings)) == 0
    plain, fp8 = (val_losses(tmp_path / f"{name}.txt") for name in ("bf16", "fp8"))
    assert plain[30] < plain[0] - 0.5 and abs(fp8[30] - plain[30]) < 0.03
    assert read_checkpoint(find_checkpoint(tmp_path / "fp8"))["fp8_scales"]


@pytest.mark.parametrize("count", [4, 8])
def test_record92_takes_any_number_of_micro_batches_and_warns_of_another_than_the_records(count, data, tmp_path):
    assert full_run(toy_flags(data=data, out=tmp_path, run_id="x", micro_batches=count, val_every=0, **RECORD92)) == 0
    log = tmp_path / "x.txt"
    assert ("\nwarning: each micro-batch has its own sampled softmax" in log.read_text()) == (count != 8)
    assert val_losses(log)[12] < val_losses(log)[0] - 0.1


def test_a_terminal_gets_a_progress_bar(data, tmp_path):
    reader, writer = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=writer, check=True)
    flags = toy_flags(data=data, out=tmp_path, depth=2)
    child = subprocess.Popen(command("train_gpt.py", *flags), stdout=writer, env=ENV)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other end has closed
        while more := os.read(reader, 4096):
            shown += more
    assert child.wait() == 0
    assert re.search(rb"<\d\d:\d\d, [\d.]+k? tokens/s", shown)
    assert b"step 12 of 12" in shown and b"step:12/12" not in shown


def test_a_new_run_never_overwrites_an_old_one(data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path, run_id="same", depth=2)
    assert full_run(flags) == 0
    log = (tmp_path / "same.txt").read_bytes()
    assert "same.txt belongs to an earlier run" in refusal(tg.main, monkeypatch, capsys, *flags)
    assert (tmp_path / "same.txt").read_bytes() == log
    (tmp_path / "same.txt").unlink()
    assert "step_000012.pt belongs to an earlier run" in refusal(tg.main, monkeypatch, capsys, *flags)
