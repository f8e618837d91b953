"""Gives the GPT's matrices the modules and the names that libraries such as PEFT look for. An export has a copy.

The trainer reads bare matrices. So each moves into an nn.Linear or an nn.Embedding, and is lent back for a forward
pass: as it is or, if a library has wrapped the module, as the matrix that the wrapper computes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import train_gpt as tg

# By the class of the owner: its matrix -> the module's name.
_NAMES = {
    "GPT": {"embed": "embed_tokens", "head": "lm_head"},
    "Attention": {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": "o_proj"},
    "MLP": {"up": "up_proj", "down": "down_proj"},
}


class Moved(NamedTuple):
    owner: nn.Module
    matrix: str
    module: str


def _holder(matrix: str, weight: Tensor) -> nn.Module:
    if matrix == "embed":
        return nn.Embedding.from_pretrained(weight, freeze=False)
    weight = weight.T.contiguous() if matrix == "down" else weight  # the trainer stores that one (in, out)
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


def move_into_modules(model: tg.GPT) -> list[Moved]:
    moved = []
    for owner in list(model.modules()):
        for matrix, module in _NAMES.get(type(owner).__name__, {}).items():
            weight = owner._parameters.get(matrix)
            if weight is not None and weight.ndim == 2:  # a fork's may be otherwise
                delattr(owner, matrix)
                owner.add_module(module, _holder(matrix, weight.detach()))
                moved.append(Moved(owner, matrix, module))
    return moved


def _matrix_of(module: Any, matrix: str) -> Tensor:
    """A linear map, LoRA's included, gives its own matrix when it is applied to the identity."""
    weight = module.weight
    if type(module) not in (nn.Linear, nn.Embedding):
        if matrix == "embed":
            return module(torch.arange(len(weight), device=weight.device))
        weight = module(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)).T
    return weight.T if matrix == "down" else weight


@contextlib.contextmanager
def lent_back(moved: list[Moved]) -> Iterator[None]:
    """For a block, each owner has its matrices again. Within another such block, this does nothing."""
    missing = [entry for entry in moved if entry.matrix not in vars(entry.owner)]
    try:
        for owner, matrix, module in missing:
            vars(owner)[matrix] = _matrix_of(getattr(owner, module), matrix)
        yield
    finally:
        for owner, matrix, _ in missing:
            vars(owner).pop(matrix, None)
