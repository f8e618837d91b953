"""What the tests of runs, comparisons and sweeps share: small logs, and the manual's examples."""

import json
import re
import shlex
import subprocess

from support import ROOT

from tools import compare

RULE = "=" * 100


def log_text(loss, seconds=2.0, hardware="1 x CPU", validation="1 tokens", source="import os\n", more="", **settings):
    return (
        f"{source}{RULE}\nRunning Python 3.12\nHardware: {hardware}\nSettings: {json.dumps(settings)}\n"
        f"{more}Validation data: {validation}\n{RULE}\n"
        "step:0/10 val_loss:10.8000 train_time:0ms step_avg:0.00ms\n"
        f"step:5/10 val_loss:{loss + 0.5:.4f} train_time:{500 * seconds:.0f}ms step_avg:200.00ms\n"
        f"step:10/10 val_loss:{loss:.4f} train_time:{1000 * seconds:.0f}ms step_avg:200.00ms\n"
        "peak memory allocated: 7 MiB reserved: 8 MiB\n"
    )


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def compared(capsys, *args):
    """compare.py's object, and what it said on stderr."""
    compare.run([*map(str, args), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out), err


def example(words):
    """The arguments of the one command in docs/experiments.md that has these words."""
    lines = (ROOT / "docs" / "experiments.md").read_text("utf-8").splitlines()
    (line,) = [line for line in lines if line.startswith("    python tools/") and words in line]
    return shlex.split(line)[2:]


def pack(folder, check=True):
    """With the command of docs/experiments.md."""
    paragraphs = (ROOT / "docs" / "experiments.md").read_text("utf-8").split("\n\n")
    (command,) = [paragraph for paragraph in paragraphs if "tar -cJf" in paragraph]
    subprocess.run(command, shell=True, cwd=folder, check=check)


def training_example(words):
    """The arguments of each command in the one shell block of docs/training.md that has these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "training.md").read_text("utf-8"), re.DOTALL)
    (block,) = [block for block in blocks if words in block]
    return [shlex.split(line, comments=True)[2:] for line in block.splitlines()]
