"""Finding, verifying and reading checkpoints. The script writes them."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import struct
import sys
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from looped_nanogpt.common import file_identity, relative_error, replace_file, tool_command
from looped_nanogpt.run.trainer import FastTrainer
from train_gpt import (
    CHECKPOINT_VERSION,
    Config,
    Optimizer,
    UsageError,
    config_from_data,
    model_signature,
    one_line,
    own_source,
    require,
    run_folder,
)


def is_own_model(checkpoint: dict[str, Any], config: Config) -> bool:
    """Does this source compute what the one that wrote the checkpoint did, given that run's settings?"""
    if checkpoint["source"] == own_source():
        return True
    saved, own = checkpoint["signature"], model_signature(config)
    comparable = bool(saved and own and len(saved) == len(own))
    return comparable and relative_error([torch.tensor(own)], [torch.tensor(saved)]) < 3e-4


def checkpoint_bytes(optimizer: Optimizer) -> int:
    size = 0
    for bank in optimizer.banks:
        copies = bank.world.size if bank.sharded else 1
        size += copies * sum(tensor.nbytes for tensor in (bank.master, *bank.state.values()))
    return size


def require_room_for_checkpoints(trainer: FastTrainer, step: int, keeps_best: bool) -> None:
    """A new checkpoint is written before the oldest is removed."""
    config, folder = trainer.config, run_folder(trainer.config)
    planned = (
        config.steps // config.checkpoint_every - step // config.checkpoint_every if config.checkpoint_every else 0
    )
    planned += config.checkpoint_at_end and not (
        config.checkpoint_every and config.steps % config.checkpoint_every == 0
    )
    size = checkpoint_bytes(trainer.optimizer)
    more = min(planned, max(1, config.keep_checkpoints + 1 - len(list_checkpoints(folder))))
    more += keeps_best and not (folder / BEST_NAME).exists()
    free = shutil.disk_usage(folder).free
    require(
        more * size <= free,
        f"the disk of {folder} has {free / 2**30:.1f} GiB free, too little for {more} more checkpoint(s) of "
        f"{size / 2**30:.1f} GiB; change --out, lower --keep-checkpoints or --ngram-rows, or, if you need no model, "
        "pass --no-checkpoint-at-end",
    )


BEST_NAME = "best.pt"  # where the data repeats: the model with the lowest validation loss, unless that is the last
_PLACES = "places.json"  # beside the checkpoints: where the data and the tokenizer are on this machine


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*.pt") if re.fullmatch(r"step_\d+(\.v\d+)?", path.stem)]
    return sorted(found, key=lambda path: (_step_of(path), path.suffixes[:-1]))  # a converted one follows its original


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name[5:].partition(".")[0])


def find_checkpoint(path: Path) -> Path:
    """A checkpoint, or the newest in a folder."""
    found = list_checkpoints(path) if path.is_dir() else [path]
    require(found and path.exists(), f"no checkpoint at {path}; give a step_*.pt file or its folder")
    return found[-1]


def find_model(path: Path) -> Path:
    """A checkpoint or, of a run's folder, its best model. That is the newest, unless the run has kept a better one."""
    return path / BEST_NAME if (path / BEST_NAME).is_file() else find_checkpoint(path)


def newest_good(path: Path, warn: bool = True) -> Path:
    """find_checkpoint, but in a folder it passes over those that are damaged."""
    for found in reversed(list_checkpoints(path) if path.is_dir() else []):
        try:
            read_checkpoint(found)
            return found
        except _Damaged as damage:
            if warn:
                print(f"warning: {damage}; trying an older one", file=sys.stderr, flush=True)
    return find_checkpoint(path)


def set_aside_later(folder: Path, step: int) -> list[str]:
    """Checkpoints beyond the one that a run goes on from are damaged, or abandoned. They must not count as newest."""
    lines = []
    later = [path for path in list_checkpoints(folder) if _step_of(path) > step]
    if step == 0:  # a run that starts again may have other data
        later += folder.glob(BEST_NAME)
    for path in later:
        aside = path.rename(path.with_name(f"{path.stem}.set-aside-{uuid.uuid4().hex[:6]}.pt"))
        lines.append(f"warning: {path.name} is later than where this run goes on, and is now {aside}")
    return lines


class _Damaged(UsageError):
    """A checkpoint's bytes are not those that were written."""


@functools.lru_cache(16)
def verified_crc(path: Path, identity: tuple[int, ...]) -> int:
    """A checkpoint is a zip archive. Hold each entry against its CRC, which torch.load does not, and sum them up."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type for entry in archive.infolist()) or archive.testzip():
            raise zipfile.BadZipFile("a checksum is wrong")
        return sum(entry.CRC for entry in archive.infolist())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Checked once, and then memory-mapped, so reading one takes no memory until a tensor is used."""
    path = Path(path)
    try:
        verified_crc(path, file_identity(path))
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = {**checkpoint}["version"]
        if "streamed" in checkpoint:
            _map_table(checkpoint, path)
    except (PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise _Damaged(f"{path} is damaged, or is not this trainer's checkpoint ({one_line(error)[:80]})") from error
    known = version in range(1, CHECKPOINT_VERSION + 1)
    require(known, f"{path} has format version {version}; this trainer reads up to {CHECKPOINT_VERSION}")
    parts = "settings", "source", "progress", "position", "shards", "weights", "optimizer", "pending"
    require(all(part in checkpoint for part in parts), f"{path} is not this trainer's checkpoint")
    return checkpoint


def _map_table(checkpoint: dict[str, Any], path: Path) -> None:
    """The n-gram table and its state are entries of their own in the archive: put them with the other tensors."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        root = archive.namelist()[0].partition("/")[0]
        for key, (dtype, shape) in checkpoint["streamed"].items():
            entry = archive.getinfo(f"{root}/table/{key}")
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and padding, which precede its bytes
            start = entry.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
            # A map that could be written would count as memory, of which there may be less. torch warns of the others.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                raw = torch.from_numpy(np.memmap(path, np.uint8, "r", start, (entry.file_size,)))
            holder = checkpoint["weights"] if key == "weight" else checkpoint["optimizer"]["ngram.table"]
            holder["ngram.table" if key == "weight" else key] = raw.view(dtype).view(shape)


def which_model(checkpoint: dict[str, Any], path: Path) -> str | None:
    """A line for the user, if these are not the run's final weights."""
    step, steps = checkpoint["progress"]["step"], checkpoint["settings"]["steps"]
    if "best_val_loss" in checkpoint:
        loss = checkpoint["best_val_loss"]
        return f"note: taking {path}, of step {step} of {steps}, whose validation loss of {loss:.4f} was the lowest"
    return f"warning: {path} is of step {step} of {steps}, so it is not the final model" if step < steps else None


def with_places(settings: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's settings, with the whole paths that its run's folder has kept, if it is still there."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        places = json.loads(checkpoint.with_name(_PLACES).read_bytes())
        return settings | {name: str(places[name]) for name in ("data", "tokenizer") if name in places}
    return settings


def saved_config(path: Path) -> Config:
    checkpoint = read_checkpoint(path)
    if checkpoint["version"] < CHECKPOINT_VERSION:
        converted = path.with_name(f"{path.stem}.v{CHECKPOINT_VERSION}.pt")
        command = shlex.join([*tool_command("upgrade"), str(path), str(converted)])
        raise UsageError(f"{path} is in an earlier format; convert it, and use the new file or its folder: {command}")
    return config_from_data(with_places(checkpoint["settings"], path), path)


def write_places(config: Config) -> None:
    given = {"data": config.data, "tokenizer": config.tokenizer}
    places = {name: os.path.abspath(x) if os.path.exists(x) else x for name, x in given.items() if x}  # or a hub name
    replace_file(run_folder(config) / _PLACES, json.dumps(places).encode())
