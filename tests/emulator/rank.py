"""One rank, as emulate.py starts it under the preloaded device:  rank.py SCRIPT [the script's flags]"""

import gc
import os
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import launches
import stand_ins
import torch
import torch.distributed as dist


def meet_in_a_file() -> None:
    """The ranks find each other as under torchrun, but no socket is opened."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(f"{os.environ['EMULATOR_MAIL']}/store", size)
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers["env"] = lambda *_, **__: iter([(store, rank, size)])


def summary() -> str:
    generated = [count for name, count in launches.ran.items() if name.startswith("triton_")]
    named = [f"{name} {count}" for name, count in sorted(launches.ran.items()) if not name.startswith("triton_")]
    counters = torch._dynamo.utils.counters
    traced = counters["aot_autograd"]["total"] - counters["aot_autograd"]["autograd_cache_hit"]
    return (
        f"emulator: ran {', '.join(named)}; {sum(generated)} launches of {len(generated)} kernels from Inductor; "
        f"{traced} graphs traced anew, {counters['graph_break'].total()} graph breaks"
    )


def main() -> int:
    del os.environ["LD_PRELOAD"]  # compilers need none
    sys.executable = os.environ["EMULATOR_PYTHON"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of kernels that are overridden
        launches.install()
        stand_ins.install(fa3=os.environ["EMULATOR_ATTENTION"] == "FA3")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)  # only its variable-length form has a stand-in
    if os.environ.get("MASTER_ADDR") == "unused":
        meet_in_a_file()

    gc.freeze()
    gc.set_threshold(100_000, 50)  # compilation makes millions of objects
    sys.argv = sys.argv[2:] if sys.argv[1] == "-u" else sys.argv[1:]  # as torchrun starts its ranks
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            return stop.code if isinstance(stop.code, int) else print(stop.code, file=sys.stderr) or 1
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # another rank may be waiting for what this one has queued
    if launches.ran and os.environ.get("RANK", "0") == "0":
        print(summary(), file=sys.stderr)
    return 0


if __name__ == "__main__":
    try:
        status = main()
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)  # torch's exit handlers would wait for ranks that have gone
