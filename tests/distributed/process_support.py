"""What the tests that start and stop real processes share."""

import signal
import subprocess
import time

from support import ENV

from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint

# A sharded table, a sampled softmax, the pointer, experts, averaged weights, and a loop that begins half way.
EVERYTHING = dict(candidates=(32, 48, 96), loop_start=0.5, depth=3, repeat_data=True)


def weights_of(path):
    return read_checkpoint(find_checkpoint(path))["weights"]


def heed_hangups():
    """Under nohup a child would inherit an ignored SIGHUP."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def start(argv, log, line, **options):
    """Start a run, and return once its log has a line that begins so."""
    child = subprocess.Popen(
        argv, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=heed_hangups, **options
    )
    while not (log.exists() and f"\n{line}" in log.read_text()):
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.02)
    return child


def workers(launcher):
    return [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(launcher.pid)]).split()]
