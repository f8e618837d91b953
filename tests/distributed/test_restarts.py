"""A job that a scheduler kills and requeues, on nodes that may not be alike."""

import fcntl
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import zipfile

import pytest
from support import ENV, ROOT, command, learnable_tokens, refusal, run, toy_flags, val_losses, write_data, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, list_checkpoints
from looped_nanogpt.run.monitor import _STOP_SIGNALS
from looped_nanogpt.run.start import full_run
from looped_nanogpt.run.trainer import FastTrainer


@pytest.fixture
def job(data, tmp_path):
    """The flags of a run on its own copy of the data."""
    shutil.copytree(data, tmp_path / "data")
    return toy_flags(
        data=tmp_path / "data", out=tmp_path, run_id="x", depth=2, steps=8, checkpoint_every=3, val_every=0
    )


@pytest.mark.parametrize("more", ["--checkpoint-at-end", "--no-checkpoint-at-end", "--checkpoint-every=0"])
def test_a_finished_run_is_left_alone(more, job, tmp_path, capsys):
    flags = [*job, "--no-checkpoint-at-end", more, "--resume", "auto"]
    assert full_run(flags) == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert full_run(flags) == 0 and "has finished" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    with pytest.raises(tg.UsageError, match="--steps 9 conflicts"):
        full_run([*flags, "--steps", "9"])


@pytest.mark.parametrize("kept", [0, 5000, None], ids=["empty", "cut in its source", "in warm-up"])
def test_the_id_of_a_run_that_died_before_its_first_step_is_free(kept, job, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FastTrainer, "warm_up", lambda trainer: 1 / 0)
        full_run([*job, "--seed", "5"])
    log = tmp_path / "x.txt"
    log.write_bytes(log.read_bytes()[:kept])
    assert full_run(job) == 0
    assert log.read_text().count("\nSettings: ") == 1 and '"seed": 0' in log.read_text()


def test_a_file_that_is_no_log_is_never_replaced(job, tmp_path, monkeypatch, capsys):
    (tmp_path / "x.txt").write_text("Notes.\n")
    assert "belongs to an earlier run" in refusal(tg.main, monkeypatch, capsys, *job)
    assert "not this trainer's log" in refusal(tg.main, monkeypatch, capsys, *job, "--resume", "auto")
    assert (tmp_path / "x.txt").read_text() == "Notes.\n"


def flip_a_weight(path):
    entry = max(zipfile.ZipFile(path).infolist(), key=lambda entry: entry.file_size * ("/data/" in entry.filename))
    raw = bytearray(path.read_bytes())
    raw[entry.header_offset + 500] ^= 1
    path.write_bytes(raw)


def test_a_damaged_checkpoint_is_passed_over_and_kept(job, tmp_path, monkeypatch, capsys):
    assert full_run([*job, "--no-checkpoint-at-end"]) == 0
    log, newest = tmp_path / "x.txt", tmp_path / "x" / "step_000006.pt"
    whole = val_losses(log)
    log.write_text(log.read_text().rpartition("\nstep:8/8 train")[0])  # as a kill would leave it
    flip_a_weight(newest)
    damaged = newest.read_bytes()
    assert f"{newest} is damaged" in refusal(tg.main, monkeypatch, capsys, "--resume", newest)
    assert full_run([*job, "--resume", "auto"]) == 0 and "trying an older one" in capsys.readouterr().err
    assert "\nresumed from step 3;" in log.read_text() and val_losses(log) == whole
    assert [path.read_bytes() for path in (tmp_path / "x").glob("*set-aside*")] == [damaged]

    for path in list_checkpoints(tmp_path / "x"):
        flip_a_weight(path)
    assert "is damaged" in refusal(tg.main, monkeypatch, capsys, *job, "--resume", "auto")  # and does not start afresh


def test_going_back_sets_the_abandoned_checkpoints_aside(job, tmp_path):
    assert full_run(job) == 0
    assert (
        full_run(["--resume", str(tmp_path / "x" / "step_000003.pt"), "--checkpoint-every=5", "--no-checkpoint-at-end"])
        == 0
    )
    assert [path.name for path in list_checkpoints(tmp_path / "x")] == ["step_000003.pt", "step_000005.pt"]
    assert len(list((tmp_path / "x").glob("*set-aside*"))) == 2


def test_a_second_live_copy_is_refused(job, tmp_path, monkeypatch):
    step = FastTrainer.step

    def with_a_second_copy(*args, **named):
        monkeypatch.setattr(FastTrainer, "step", step)
        for more in ([], ["--dry-run"]):
            with pytest.raises(tg.UsageError, match="another copy of this run is still running"):
                full_run([*job, "--resume", "auto", *more])
        return step(*args, **named)

    monkeypatch.setattr(FastTrainer, "step", with_a_second_copy)
    assert full_run(job) == 0
    with (tmp_path / "x" / ".lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it has let go


def after_step(number, action, monkeypatch):
    step = FastTrainer.step

    def stepped(trainer, work, plan):
        result = step(trainer, work, plan)
        if plan.step + 1 == number:
            action()
        return result

    monkeypatch.setattr(FastTrainer, "step", stepped)


@pytest.mark.parametrize("number", _STOP_SIGNALS, ids=lambda number: number.name)
def test_each_stop_signal_saves_a_checkpoint(number, job, tmp_path, monkeypatch):
    before = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    after_step(4, lambda: signal.raise_signal(number), monkeypatch)
    try:
        assert full_run([*job, "--checkpoint-every", "0"]) == 128 + number
    finally:
        signal.signal(number, before)
    assert find_checkpoint(tmp_path / "x").name == "step_000005.pt"


def test_a_closed_pipe_saves_a_checkpoint(job, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command("train_gpt.py", *job), stdout=writer, stderr=subprocess.PIPE, env=ENV)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
    assert find_checkpoint(tmp_path / "x").name == "step_000002.pt"


def test_a_replaced_validation_shard_does_not_change_the_loss(job, tmp_path, monkeypatch):
    assert full_run([*job, "--run-id", "calm"]) == 0
    after_step(2, lambda: write_shard(tmp_path / "data" / "toy_val_0.bin", [7] * 600), monkeypatch)
    assert full_run(job) == 0
    assert val_losses(tmp_path / "x.txt") == val_losses(tmp_path / "calm.txt")


@pytest.mark.parametrize(("name", "count"), [("toy_train_1", 6000), ("toy_train_1", 10), ("toy_train_2", 6000)])
def test_a_replaced_training_shard_stops_the_run(name, count, job, tmp_path, monkeypatch, capsys):
    path = tmp_path / "data" / f"{name}.bin"
    after_step(2, lambda: write_shard(tmp_path / "new", learnable_tokens(9, count)).replace(path), monkeypatch)
    assert f"{path} has changed since the run began" in refusal(tg.main, monkeypatch, capsys, *job, "--steps", 20)


def test_an_unusable_folder_or_a_full_disk_is_named(job, tmp_path, monkeypatch, capsys):
    (tmp_path / "x").symlink_to(tmp_path / "unmounted" / "x")
    assert f"cannot write {tmp_path / 'x'}" in refusal(tg.main, monkeypatch, capsys, *job)
    assert not (tmp_path / "x.txt").exists()

    (tmp_path / "x").unlink()
    (tmp_path / "x").mkdir()
    (tmp_path / "x" / "partial.tmp").symlink_to("/dev/full")
    assert f"the disk is full: cannot write {tmp_path}/x/step_000003.pt" in refusal(tg.main, monkeypatch, capsys, *job)

    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    errors = run("train_gpt.py", *job, "--run-id", "y", status=1, preexec_fn=limit).stderr
    assert errors.splitlines() == [f"error: cannot write {tmp_path}/y.txt ([Errno 27] File too large)"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "3"}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "not by torchrun"),
        ({"WORLD_SIZE": "many"}, "WORLD_SIZE=many"),
    ],
)
def test_stray_launcher_variables(variables, words, job, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if words:
        assert words in refusal(tg.main, monkeypatch, capsys, *job, "--dry-run")
    else:
        assert full_run([*job, "--dry-run"]) == 0


def test_a_compiler_without_pythons_headers_gets_one_line(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    assert "python3-dev" in refusal(tg.main, monkeypatch, capsys, *job, "--compile")
    failure = type("InductorError", (RuntimeError,), {})("CppCompileError: C++\nx.cpp: fatal error: omp.h: missing\n")
    assert "(x.cpp: fatal error: omp.h: missing); mend the compiler, or pass --no-compile" in tg._explained(failure)


# Two nodes, as two processes that each make several runs: starting one takes longer than all of them.
NODE = """
import json, os, sys, train_gpt as tg
for port, flags in json.loads(sys.argv[1]):
    os.environ["MASTER_PORT"] = str(port)
    sys.argv[1:] = flags
    tg.main()
    tg.dist.destroy_process_group()
"""


def test_nodes_that_differ_say_so_and_never_hang(job, tmp_path):
    assert full_run([*job, "--no-checkpoint-at-end"]) == 0
    (tmp_path / "x.txt").unlink()
    other = write_data(tmp_path / "other")
    write_shard(other / "toy_train_1.bin", learnable_tokens(9, 6000))
    fresh, nowhere = [*job, "--run-id", "y"], str(tmp_path / "nowhere")

    def with_data(folder):
        at = fresh.index("--data") + 1
        return [*fresh[:at], str(folder), *fresh[at + 1 :]]

    cases = {
        "the shard toy_train_1.bin differs": (fresh, with_data(other)),
        "--muon-lr differs from rank 0's (0.5 against 0.023)": (fresh, [*fresh, "--muon-lr", "0.5"]),
        "the checkpoint differs": ([*job, "--resume", "auto"], [*job, "--resume", "auto", "--out", nowhere]),
        "no checkpoint at": (["--resume", str(tmp_path / "x")], ["--resume", nowhere, "--device", "cpu"]),
        "no shards match": (fresh, with_data(nowhere)),
    }
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in cases]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()

    def node(rank):
        runs = json.dumps([(port, flags[rank]) for port, flags in zip(ports, cases.values(), strict=True)])
        env = ENV | {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "RANK": str(rank)}
        return subprocess.Popen(
            [sys.executable, "-c", NODE, runs], cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True
        )

    for child in [node(0), node(1)]:
        errors = [line for line in child.communicate(timeout=120)[1].splitlines() if line.startswith("error")]
        assert [line[: 15 + len(words)] for line, words in zip(errors, cases, strict=True)] == [
            f"error: rank 1: {words}" for words in cases
        ]


def test_the_slurm_script_survives_requeueing(job, tmp_path):
    page = (ROOT / "docs" / "training.md").read_text("utf-8")
    script = re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", page, re.DOTALL)[1]
    scontrol = f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path}/requeued'
    stand_ins = {"srun": 'exec "$@"', "scontrol": scontrol, "python": f'exec {sys.executable} "$@"'}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    slurm = dict(SLURM_JOB_ID="7", SLURM_NNODES="1", SLURM_GPUS_PER_NODE="1", PET_LOCAL_ADDR="127.0.0.1")
    env = ENV | slurm | {"PORT": str(port), "PATH": f"{tmp_path}:{ENV['PATH']}"}
    line = ["bash", "-c", script, "job", *job, "--steps", "100", "--repeat-data", "--checkpoint-every", "0"]

    child = subprocess.Popen(line, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    assert any(text.startswith("step:1/") for text in child.stdout)
    child.send_signal(signal.SIGUSR1)
    assert "stopped by a signal" in child.communicate(timeout=120)[0] and child.returncode == 0
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    subprocess.run(line, cwd=ROOT, env=env, check=True, capture_output=True, timeout=120)
    assert "\nresumed from step " in (tmp_path / "x.txt").read_text() and 100 in val_losses(tmp_path / "x.txt")
