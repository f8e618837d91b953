"""Ways to run the real commands on the emulated H100."""

import argparse
import subprocess
import sys
import tempfile

import check
from emulate import Machine
from support import ENV, ROOT

EMULATOR = ROOT / "tests" / "emulator"
LOOP = "--loop-passes 2"
MAIN_MODEL = "--depth 4"  # the default. The tests that compile share it, and so its cached graph
OLDEST_TORCH = "2.11.0"  # that run.sh accepts


def machine(*options):
    parser = argparse.ArgumentParser()
    Machine.add_options(parser)
    return Machine.from_options(parser.parse_args([*map(str, options)]))


def emulate(script, *args, options=("--ranks", 0), status=0):
    """All that a script prints."""
    with tempfile.TemporaryFile("a+") as output:
        ended_with = machine(*options).run([str(ROOT / script), *map(str, args)], output)
        output.seek(0)
        printed = output.read()
    assert ended_with == status, printed[-5000:]
    return printed


def run_check(flags, *options, checkout=ROOT, status=0):
    """What check.py prints. Its status 0 says that the runs agree, and that no fast path has fallen back."""
    line = [sys.executable, EMULATOR / "check.py", checkout, *map(str, options), "--", *flags.split()]
    done = subprocess.run(line, env=ENV, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-5000:] + done.stderr[-2000:]
    return done.stdout


def small_flags(flags):
    """These flags, with check.py's sizes and data."""
    return check.with_small_defaults(flags.split(), machine(), ROOT / "train_gpt.py")
