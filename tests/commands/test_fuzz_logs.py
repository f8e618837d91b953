"""Cut and altered logs, metrics and sweep folders give a result or one line. FUZZ_CASES=5000 makes it a long run."""

import bz2
import gzip
import json
import lzma
import os
import re
import sys
from pathlib import Path
from random import Random

import pytest
from experiment_support import RULE, log_text, put
from support import toy_flags

import train_gpt as tg
from tools import compare, score_sweep, sweep
from tools.runs import plot
from tools.sweeping.variants import variant_config

pytestmark = pytest.mark.slow

CASES = int(os.environ.get("FUZZ_CASES", 60))
VALUES = ["nan", "-inf", "1e308", "-1e308", "1e-320", "0", "-1", "9" * 15, "9" * 400, "9" * 5000, "null", "true",
          "[]", "{}", "[[1]]", '"x"', '"\\ud800"', "[" * 5000, "NaN", "1.5"]  # fmt: skip
SCRAPS = ["\0", "\n", "\r", f"\n{RULE}\n", "\nresumed from step 3\n", "\ndiverged at step 1\n", "0: ", "[a1]:", "$^$",
          "\x1b[1m", "\ns:3 tel:2.0\n", "\nstep:0/0 val_loss:1 train_time:0ms\n", "\nLog: .\n", "\u2028"]  # fmt: skip


def altered(random, text):
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(text))
        lines = text.splitlines(keepends=True)
        values = list(re.finditer(r'\d[\d.]*|(?<=: )"[^"]*"|true|false|null|\[[^\]]*\]|\{[^{}]*\}', text))
        match random.randrange(6):
            case 0:
                text = text[:at]
            case 1:
                text = text[:at] + text[at + random.randint(1, 80) :]
            case 2:
                text = text[:at] + random.choice(SCRAPS) + text[at:]
            case 3:
                text = "".join(random.choices(lines, k=len(lines)))
            case _ if values:
                value = random.choice(values)
                text = text[: value.start()] + random.choice(VALUES) + text[value.end() :]
    raw = bytearray(random.choice([bytes] * 7 + [gzip.compress, bz2.compress, lzma.compress])(text.encode()))
    if raw and random.random() < 0.2:
        raw[random.randrange(len(raw))] = random.randrange(256)
    return bytes(raw)


@pytest.fixture
def answers(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and returns its output if it gave a result."""
    monkeypatch.chdir(tmp_path)

    def call(main, *args):
        monkeypatch.setattr(sys, "argv", ["command", *args])
        status = main()
        out, err = capsys.readouterr()
        assert status in (0, 1) and (out or err.splitlines()[-1].startswith("error: "))
        return out

    return call


def test_logs(answers):
    for seed in range(CASES):
        random = Random(seed)
        for name in ("a/1.txt", "a/2.txt", "b/1.txt", "b/2.txt"):
            settings = dict(seed=int(name[2]), lr=0.5, run_id=name, recipe={"name": "r", "stages": [{"lr": 1}]})
            text = log_text(3 + random.random(), 1 + random.random(), **settings)
            put(Path(name), altered(random, text) if random.random() < 0.6 else text)
        flags = random.choice([["--json"], ["--json", "--split"], ["--markdown"], ["--diff"], []])
        out = answers(compare.main, "a", "b", *flags, *["--plot", "a.png"] * (seed % 100 == 0))
        if out and "--json" in flags:
            json.loads(out, parse_constant=pytest.fail)


def test_metrics(answers, monkeypatch):
    put(Path("a.txt"), log_text(3.2))
    rows = "".join(json.dumps({"step": step, "train_time": step / 2, "lr/head": 0.1}) + "\n" for step in range(4))
    for seed in range(CASES):
        put(Path("a/metrics.jsonl"), altered(Random(seed), rows))
        monkeypatch.setattr(compare, "plot_metrics", plot.plot_metrics if seed % 50 == 0 else lambda *_: None)
        answers(compare.main, "a.txt", "--plot", "a.png", "--metric", "*")


def test_sweep_folders(answers, monkeypatch):
    monkeypatch.setattr(sweep, "run_all", lambda *_: None)
    monkeypatch.setattr(sweep, "plot", lambda *_: None)
    monkeypatch.setattr(sweep.Fork, "prepare", lambda *_: None)
    flags = toy_flags()
    config = variant_config("a", ["--no-checkpoint-at-end", *flags])
    monkeypatch.setattr("tools.sweeping.variants.variant_config", lambda *_: config)
    put(Path("fork.py"), "")
    figures = {"seconds": 1, "trained": 0.5}
    whole = {
        "a/seed1.txt": log_text(3.2, **tg.config_data(config)),
        "b/seed1.txt": log_text(3.3),
        "b/.fork.json": json.dumps({"script": "fork.py", "sha256": "", "flags": ["--no-checkpoint-at-end", *flags]}),
        "README.md": "# s\n\n    python tools/sweep.py --out s\n\nMine.\n",
        "accuracy.json": json.dumps({"--longer 7-10 --loop-passes 16": {"a": {"seed1": figures, "seed2": figures}}}),
    }
    for seed in range(CASES):
        random = Random(seed)
        victim = random.choice(list(whole))
        for name, text in whole.items():
            put(Path("s", name), altered(random, text) if name == victim else text)
        had_note = b"\n\nMine.\n" in Path("s/README.md").read_bytes()
        if victim == "accuracy.json":
            answers(score_sweep.main, "s", "--base", "a")
        else:
            answers(sweep.main, "--out", "s", "--seeds", "1", "--variant", "a=", "--variant", "b=fork.py", "--", *flags)
        assert not had_note or b"Mine." in Path("s/README.md").read_bytes()
