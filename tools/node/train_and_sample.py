"""The rest of ./run.sh: torchrun, and then some text from a small model.

train_and_sample.py RUN_FOLDER [torchrun's arguments]
"""

import importlib
import subprocess
import sys
from pathlib import Path

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(importlib.import_module("tools.node.train_and_sample").main())

from .. import torchrun


def main() -> int:
    folder = sys.argv.pop(1)
    if status := torchrun.main():
        return status
    print("A sample:", flush=True)
    sample = Path(__file__).parents[1] / "sample.py"
    subprocess.run(
        [sys.executable, sample, folder, "--prompt", "The", "--tokens", "60"]
    )  # the run has succeeded anyway
    return 0
