"""Run a script's CUDA path on an emulated H100, which computes real values on the CPU. See README.md.

python emulate.py [--ranks N] [--attention FA2] SCRIPT [the script's flags]
"""

import argparse
import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "looped-nanogpt")
TORCH = "2.13.0"  # as in requirements.txt
PACKAGES = ["numpy", "tiktoken", "huggingface_hub", "tqdm", "transformers>=5"]


@contextlib.contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Tests run side by side, and only one of them should install or build."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install(version: str) -> Path:
    """The Python of an environment with this version of torch's CUDA build."""
    folder = CACHE / f"torch-{version}"
    packages = [f"torch==={version}", *PACKAGES]  # == would admit a +cpu build
    receipt = folder / "installed"
    with alone_in(folder):
        if not receipt.exists() or receipt.read_text().split() != packages:
            print(f"installing torch {version} for CUDA in {folder}: about 5 GB, once", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run(
                [folder / "bin/python", "-m", "pip", "install", "-q", *packages], check=True, stdout=sys.stderr
            )
            receipt.write_text(" ".join(packages))
    return folder / "bin/python"


def build(work: Path, site: Path, name: str, sources: Sequence[Path], flags: Sequence[str]) -> Path:
    """A shared library, which is built again only when its sources or torch have changed."""
    inputs = *sources, HERE / "device.h", site / "torch/version.py"
    folder = work / f"build-{hashlib.sha256(b''.join(map(Path.read_bytes, inputs)) + bytes(site)).hexdigest()[:12]}"
    if not (folder / name).exists():
        print(f"building {name}", file=sys.stderr)
        folder.mkdir(exist_ok=True)
        includes = [f"-I{site / x}" for x in ("torch/include", "nvidia/cu13/include", "triton/backends/nvidia/include")]
        partial = folder / f"{os.getpid()}.part"
        command = ["g++", "-std=c++20", "-DNDEBUG", "-w", "-shared", "-fPIC", *includes, *map(str, sources), *flags]
        subprocess.run([*command, "-o", partial], check=True)
        partial.replace(folder / name)
    return folder / name


def stubs(work: Path, site: Path) -> Path:
    """A source in which each function of CUDA, cuBLAS and NCCL that torch or Triton may call does nothing."""
    path = work / f"stubs-{hashlib.sha256(bytes(site)).hexdigest()[:12]}.cpp"
    if not path.exists():
        wanted = subprocess.check_output(["nm", "-D", "--undefined-only", *site.glob("torch/lib/*.so")], text=True)
        names = set(re.findall(r" ((?:_*cuda|cublas|nccl|cu)[A-Z]\w+)", wanted))
        names |= set(re.findall(r"\b(cu[A-Z]\w+)", (site / "nvidia/cu13/include/cuda.h").read_text()))
        path.write_text("".join(f'extern "C" [[gnu::weak]] long {name}() {{ return 0; }}\n' for name in sorted(names)))
    return path


@dataclass(frozen=True)
class Machine:
    """The emulated node."""

    python: Path
    work: Path
    ranks: int
    attention: str
    mib: int
    gpus: int = 1

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--ranks", type=int, default=1, help="GPUs, as under torchrun; 0: one GPU, and no process group")
        add("--gpus", type=int, default=1, help="with --ranks 0: the GPUs of a script that starts its own ranks")
        add("--attention", choices=("FA2", "FA3"), default="FA3", help="FA2: as if flash-attn-3 were not installed")
        add("--mib", type=int, default=2048, help="each GPU's memory")
        add("--torch", default=TORCH, metavar="VERSION", help="which to install and run")
        add("--python", type=Path, help="install nothing: this one has torch for CUDA 13")
        add("--work", type=Path, default=CACHE / "emulator", help="for builds and compiled code")

    @classmethod
    def from_options(cls, args: argparse.Namespace) -> "Machine":
        args.work.mkdir(parents=True, exist_ok=True)
        python = args.python.absolute() if args.python else install(args.torch)
        return cls(python, args.work.resolve(), args.ranks, args.attention, args.mib, args.gpus)

    def environment(self) -> dict[str, str]:
        where = "import sysconfig; print(sysconfig.get_paths()['purelib'])"
        site = Path(subprocess.check_output([self.python, "-c", where], text=True).strip())
        with alone_in(self.work):
            sources = [HERE / "device.cpp", HERE / "nccl.cpp", stubs(self.work, site)]
            device = build(self.work, site, "libcuda.so.1", sources, ["-O1", "-Wl,-soname,libcuda.so.1"])
            libraries = [f"-L{site}/torch/lib", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
            operators = build(self.work, site, "operators.so", [HERE / "operators.cpp"], libraries)
        environment = os.environ | dict(
            EMULATOR_DEVICE=str(device), EMULATOR_OPERATORS=str(operators), EMULATOR_MIB=str(self.mib),
            EMULATOR_GPUS=str(self.ranks or self.gpus), EMULATOR_ATTENTION=self.attention,
            OMP_NUM_THREADS="1", MALLOC_TOP_PAD_=str(64 << 20),
            MALLOC_MMAP_THRESHOLD_=str(32 << 20),  # or page faults would cost more than the arithmetic
            TORCHINDUCTOR_CACHE_DIR=str(self.work / "compiled"), TRITON_CACHE_DIR=str(self.work / "compiled/triton"),
            TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0",
            PYTHONPYCACHEPREFIX=str(self.work / "bytecode"), PYTORCH_KERNEL_CACHE_PATH=str(self.work),
            CUBLAS_WORKSPACE_CONFIG=":16:8", CUBLASLT_WORKSPACE_SIZE="128", TORCH_NCCL_ENABLE_MONITORING="0",
            TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="0",  # it would ask NVML, which is not there
        )  # fmt: skip
        for name in ("PYTHONDONTWRITEBYTECODE", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"):
            environment.pop(name, None)
        return environment

    def write_python(self, folder: Path) -> Path:
        """A `python` that runs on the emulator. It is a script's sys.executable, so its children are emulated too."""
        command = shlex.join([str(self.python), "-Xfaulthandler", str(HERE / "rank.py")])
        path = folder / "python"
        path.write_text(f'#!/bin/sh\nLD_PRELOAD=$EMULATOR_DEVICE exec {command} "$@"\n')
        path.chmod(0o755)
        return path

    @contextlib.contextmanager
    def started(self, command: Sequence[str], output: IO[str] | None = None) -> Iterator[list[subprocess.Popen[bytes]]]:
        """A script's process on every rank."""
        environment = self.environment()
        with tempfile.TemporaryDirectory(dir=self.work) as mail:
            python = self.write_python(Path(mail))
            environment |= dict(EMULATOR_MAIL=mail, EMULATOR_PYTHON=str(python))
            size = str(self.ranks)
            shared = dict(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="unused", MASTER_PORT="0")
            places = [shared | dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(self.ranks)] or [{}]
            processes = [
                subprocess.Popen([python, *command], env=environment | place, stdout=output, stderr=output)
                for place in places
            ]
            try:
                yield processes
            finally:
                for process in processes:
                    process.kill()
                    process.wait()

    def run(self, command: Sequence[str], output: IO[str] | None = None) -> int:
        with self.started(command, output) as processes:
            return finish(processes)


def finish(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    """Wait for all ranks or, as torchrun does, for the first that fails. The others get a moment to say why."""
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        time.sleep(0.1)
    with contextlib.suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(3)
    status = next(filter(None, statuses), 0)
    return 128 - status if status < 0 else status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Machine.add_options(parser)
    parser.add_argument("script")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with Machine.from_options(args).started([args.script, *args.flags]) as processes:

        def pass_on(number: int, frame: object) -> None:
            for process in processes:
                process.send_signal(number)

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, pass_on)
        return finish(processes)


if __name__ == "__main__":
    sys.exit(main())
