"""Builds the pair mask in a child process, while the steps run."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import typing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from looped_nanogpt.common import in_background
from train_gpt import Config, World, gpt2_tokens, one_line, own_source, pair_mask, require

_MASK_PATIENCE = 60  # seconds that the last validation waits for the child


# It reads build_pair_mask's arguments, and writes the mask to the pipe whose number it is given.
_CHILD = """
import pickle, sys
import train_gpt

mask = train_gpt.build_pair_mask(*pickle.load(sys.stdin.buffer))
with open(int(sys.argv[1]), "wb") as pipe:
    pipe.write(mask.numpy().data)
"""


class PairMaskBuilder:
    """Builds the pair mask beside the steps: once, on rank 0, which also uploads it as soon as it is done.

    That takes a child process, since in a thread so much pure Python would hold up the steps. The child is started
    afresh, because a fork of so large a process would hold them up too.
    """

    def __init__(self, config: Config, world: World, notes: list[str]) -> None:
        """Nothing is built here. The work lies between `start` and `finish`, and so on the clock."""
        self.config = config
        self.world = world
        self.notes = notes
        self.child: subprocess.Popen[bytes] | None = None
        shape = config.padded_vocab, config.padded_vocab // 8
        self.mask = self.on_host = torch.empty(shape, dtype=torch.uint8, device=world.device)
        self.stream = None
        if world.rank == 0 and world.device.type == "cuda":
            self.on_host = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
            self.stream = torch.cuda.Stream()  # so that the upload overlaps the steps
            self.stream.wait_stream(torch.cuda.current_stream())
        if world.connected and world.device.type == "cuda":
            dist.broadcast(self.mask, 0)  # NCCL takes long over the first collective of a kind

    def start(self) -> None:
        if self.world.rank == 0:
            self.received = in_background(self.world, self._receive)

    def _receive(self) -> None:
        from_child, to_parent = os.pipe()
        with tempfile.TemporaryDirectory() as folder, open(from_child, "rb") as pipe:
            try:
                Path(folder, "train_gpt.py").write_text(own_source(), "utf-8")  # the file may have been edited since
                Path(folder, "pair_mask_child.py").write_text(_CHILD)
                self.child = subprocess.Popen(
                    [sys.executable, Path(folder, "pair_mask_child.py"), str(to_parent)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[to_parent],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # for whatever a fork imports
                )
            finally:
                os.close(to_parent)
            with self.child, typing.cast(Any, self.child.stdin) as to_child:
                pickle.dump((self.config.padded_vocab, gpt2_tokens(self.config.tokenizer)), to_child)
                to_child.flush()
                size = pipe.readinto(self.on_host.numpy().data)
        require(size == self.on_host.nbytes, f"it ended with status {self.child.returncode}")
        if self.stream is not None:
            with torch.cuda.stream(self.stream):
                self.mask.copy_(self.on_host, non_blocking=True)

    def finish(self) -> Tensor:
        """The mask, on every rank's device."""
        if self.world.rank == 0:
            try:
                self.received.result(_MASK_PATIENCE)
            except Exception as problem:  # then build it here, where an error shows
                self.stop()
                self.notes.append(f"not using a child process for the pair mask ({one_line(problem)})")
                self.mask = pair_mask(self.config, self.world.device)
            if self.stream is not None:
                torch.cuda.current_stream().wait_stream(self.stream)
        if self.world.connected:
            dist.broadcast(self.mask, 0)
        return self.mask

    def stop(self) -> None:
        """A run that ends early leaves no process behind."""
        if self.child is not None:
            self.child.kill()
