"""torchrun, ending with the run's own status. Its traceback would bury the last thing that the ranks said."""

import os
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "7200")  # for a last checkpoint, with the largest table
    try:
        # torchrun passes these on to the ranks. Any other signal would end it, and leave them running.
        signals = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2,SIGXCPU"
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            signals = signals.replace("SIGHUP,", "")
        run.run(run.parse_args([f"--signals-to-handle={signals}", *sys.argv[1:]]))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:  # the rank has said why
            return failure.exitcode
        print(f"error: rank {rank} was ended by {signal.Signals(-failure.exitcode).name}", file=sys.stderr)
        return 128 - failure.exitcode
    return 0


if __name__ == "__main__":
    sys.exit(main())
