"""Loads a checkpoint into a trainer, at any number of ranks and in the middle of any cycle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.speed.banks import FastRowBank, SparseBank
from train_gpt import (
    GPT,
    PIECE_BYTES,
    Bank,
    Config,
    Optimizer,
    Position,
    Progress,
    RowBank,
    World,
    interleaved_row,
    require,
    trained_buffers,
    wait,
)


def pending_grads(optimizer: Optimizer) -> dict[str, tuple[Tensor, Tensor]]:
    """This rank's gradients that wait for their next update, as (rows, values).

    Each rank's are saved apart: summing them now would round otherwise than an unbroken run does.
    """
    pending = {}
    for bank in optimizer.banks:
        bank.reclaim_grads()
        if isinstance(bank, RowBank):
            if bank.mid_cycle:
                read = bank.rows_grad().any(1)
                rows = interleaved_row(bank.route.wanted[read], len(bank.weight), bank.world.size)
                pending["ngram.table"] = rows.cpu(), bank.rows_grad()[read].cpu()
        elif bank.every > 1 or bank.slows:
            for name, parameter in bank.parameters.items():
                grad = torch.atleast_2d(parameter.grad)
                rows = grad.flatten(1).any(1).nonzero()[:, 0]
                if len(rows):
                    pending[name] = rows.cpu(), grad[rows].cpu()
    return pending


def _copy_share(bank: Bank, name: str, own: Tensor, saved: Tensor) -> None:
    """Copy this rank's part of a parameter, or of its optimizer state, into the bank's tensor `own`."""
    if isinstance(bank, RowBank | SparseBank):
        share = saved[bank.world.rank :: bank.world.size]
        count = max(1, PIECE_BYTES // own[0].nbytes)  # on their way to a GPU, they are first made contiguous
        for target, piece in zip(own[: len(share)].split(count), share.split(count), strict=True):
            target.copy_(piece)
        return
    saved = saved.flatten()
    start = (bank.offsets[name] - bank.own.start) * own[0].numel()
    target = own.view(-1)[max(start, 0) : max(start + len(saved), 0)]
    target.copy_(saved[max(-start, 0) :][: len(target)])


@torch.no_grad()
def import_state(optimizer: Optimizer, world: World, path: Path, only_weights: bool = False) -> None:
    """The reverse of export_state, at any world size."""
    for bank in optimizer.banks:
        checkpoint = read_checkpoint(path)  # mapped afresh, so that no more than one bank of it is ever resident
        for name, parameter in bank.parameters.items():
            if only_weights:
                if name in checkpoint["weights"]:  # the loop's may be new
                    _copy_share(bank, name, bank.master, checkpoint["weights"][name])
                continue
            saved = {"weight": checkpoint["weights"][name], **checkpoint["optimizer"][name]}
            for key, own in {"weight": bank.master, **bank.state}.items():
                require(key in saved, f"{path} trained {name} with another optimizer; use the source in its log")
                _copy_share(bank, name, own, saved[key])
            for pending in checkpoint["pending"][world.rank :: world.size]:
                if name in pending and isinstance(bank, FastRowBank):
                    bank.carried.append(pending[name])
                elif name in pending:
                    rows, values = pending[name]
                    grad = torch.atleast_2d(parameter.grad)
                    grad.index_add_(0, rows.to(grad.device), values.to(grad))
        if bank.master is not bank.weight:
            bank.rule.store(bank.weight, bank.master)
        wait([bank.gather()])


@torch.no_grad()
def load_buffers(model: GPT, path: Path, rank: int = 0, ranks: int = 1) -> None:
    """A fork's buffers: this rank's own if the checkpoint is of as many `ranks`, and otherwise rank 0's."""
    by_rank = read_checkpoint(path).get("buffers")
    if not by_rank:
        return
    saved = by_rank[rank if len(by_rank) == ranks else 0]
    own = trained_buffers(model)
    for name, values in saved.items():
        fits = name in own and own[name].shape == values.shape
        require(fits, f"{path} is from another model ({name}); use the source in its log")
        own[name].copy_(values)


def restore(trainer: FastTrainer, path: Path, only_weights: bool = False) -> None:
    """import_state, and the state that the optimizer does not hold."""
    import_state(trainer.optimizer, trainer.world, path, only_weights)
    if only_weights:
        load_buffers(trainer.model, path)
    else:
        load_buffers(trainer.model, path, trainer.world.rank, trainer.world.size)
    checkpoint = read_checkpoint(path)
    if scales := trainer.kernels.delayed_scales:
        for name, row in zip(scales.names, scales.scales, strict=True):
            row.copy_(checkpoint.get("fp8_scales", {}).get(name, row))
    if only_weights:
        return

    # The first cycle's routes must bring home the gradients that were waiting.
    carried = trainer.loader.carried[checkpoint["progress"]["step"]] = {}
    sparse = [name for bank in trainer.optimizer.sparse for name in bank.parameters]
    for kind, names in (("ngram", ["ngram.table"]), ("tokens", sparse)):
        by_rank = [checkpoint["pending"][rank :: trainer.world.size] for rank in range(trainer.world.size)]
        rows = [[one[name][0].numpy() for one in pending for name in names if name in one] for pending in by_rank]
        carried[kind] = [np.concatenate([np.zeros(0, np.int64), *arrays]) for arrays in rows]


def check_weights(model: GPT, path: Path, may_add_loop: bool = False) -> None:
    """A checkpoint fits only the parameters of the source that wrote it."""
    saved = read_checkpoint(path)["weights"]
    own = {name: p for name, p in model.named_parameters() if name in saved or not (may_add_loop and "loop." in name)}
    odd = sorted(set(saved) ^ set(own))
    shapes = {name: parameter.shape for name, parameter in own.items()}
    if model.ngram:  # each rank has only a part of that table
        shapes["ngram.table"] = torch.Size((model.config.ngram_rows, model.config.table_dim))
    odd += [name for name in own if name in saved and saved[name].shape != shapes[name]]
    require(not odd, f"{path} is from another model ({', '.join(odd[:3])}); use the source in its log")


def resume_point(path: Path, shards: dict[str, list[int]], config: Config) -> tuple[Progress, Position]:
    saved = read_checkpoint(path)
    changed = sorted(name for name in saved["shards"] | shards if saved["shards"].get(name) != shards.get(name))
    require_same_data(changed, config, path)
    return Progress(**saved["progress"]), Position(**saved["position"])


def require_same_data(changed: Sequence[str], config: Config, path: Path) -> None:
    require(
        not changed,
        f"--resume needs the same data, and --init-from takes any; the data in {config.data} has changed since {path} "
        f"was written: {', '.join(changed[:3])}",
    )
