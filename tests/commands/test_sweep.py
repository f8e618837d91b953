import os
import signal
import subprocess
import time

from support import ENV, command, refusal, run, toy_flags, val_losses

import train_gpt as tg
from tools import sweep


def test_a_killed_sweep_goes_on_to_the_same_losses(data, tmp_path, monkeypatch, capsys):
    out, common = tmp_path / "sweep", toy_flags(data=data, depth=2, steps=120, val_every=0, repeat_data=True)
    variants = ["--variant", "base=", "--variant", "plain=--no-smear", "--variant", f"broken=--data {tmp_path}"]
    args = ["--out", out, "--seeds", 1, 2, *variants, "--", *common]
    child = subprocess.Popen(command("tools/sweep.py", *args), env=ENV, start_new_session=True)
    second = out / "plain" / "seed1.txt"
    while not (second.exists() and "\nstep:2/" in second.read_text()):
        assert child.poll() is None
        time.sleep(0.01)
    os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    first = (out / "base" / "seed1.txt").read_bytes()

    done = run("tools/sweep.py", "--jobs", 2, *args, status=1)
    order = [line.split("] ")[1].split(":")[0] for line in done.stderr.splitlines() if line.startswith("[")]
    assert order == ["plain, seed 1", "broken, seed 1", "plain, seed 2", "broken, seed 2", "base, seed 2"]
    assert "no shards match" in done.stderr
    assert (out / "base" / "seed1.txt").read_bytes() == first
    tg.run([*common, "--no-smear", "--seed", "1", "--out", str(tmp_path), "--run-id", "unbroken"])
    assert val_losses(second) == val_losses(tmp_path / "unbroken.txt")
    readme = (out / "README.md").read_text()
    assert all(
        text in readme
        for text in ("tools/sweep.py --jobs 2 --out", "1 x CPU", "| plain | 2 |", "paired", "broken/seed2")
    )
    assert (out / "loss.png").exists()
    assert "was run with another --steps" in refusal(sweep.main, monkeypatch, capsys, *args, "--steps", 20)


def test_a_bad_variant_is_refused_before_any_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for variant, words in (
        ("b=--preset tiny --device cuda", "variant b: --device cuda"),
        ("b=--heads 3", "variant b: --heads 3"),
        ("b=--seed 1", "sets --seed"),
        ("../b=", "NAME=FLAGS"),
    ):
        assert words in refusal(
            sweep.main, monkeypatch, capsys, "--out", tmp_path, "--variant", "a=", "--variant", variant
        )
    assert not list(tmp_path.iterdir())
