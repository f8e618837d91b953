"""What TRL's trainers ask of a model beyond transformers' interface. An export has a copy.

TRL replaces a model's `forward` with one that multiplies the hidden states by the LM head itself. That would leave out
the softcap and the copy pointer, and so train on another model's loss. The export declines it, and answers itself.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput


def is_fused_forward(forward: Any) -> bool:
    """Is this TRL's replacement?"""
    function = getattr(forward, "__func__", None)
    if not (inspect.isfunction(function) and "fused_lm_head" in (function.__kwdefaults__ or ())):
        return False
    if inspect.getclosurevars(function).nonlocals.get("temperature", 1) != 1:
        raise ValueError("this model trains under TRL only at a temperature of 1")
    return True


@dataclass
class TokenScores(ModelOutput):
    """Each but the loss is (B, T - 1), and zero where there is no label."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    is_top1: Tensor | None = None
    label_mask: Tensor | None = None


def token_scores(logits: Tensor, labels: Tensor, num_items_in_batch: Tensor | None) -> TokenScores:
    """logits: (B, T, V) and labels: (B, T), which are -100 where there is none."""
    labels = labels[:, 1:]
    mask = labels != -100
    log_softmax = logits[:, :-1][mask].float().log_softmax(1)  # (labels, V)
    log_probs = -F.nll_loss(log_softmax, labels[mask], reduction="none")
    entropy = -(log_softmax.exp() * log_softmax).sum(1).detach()

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    count = mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return TokenScores(
        loss=-log_probs.sum() / count,
        log_probs=spread(log_probs),
        entropy=spread(entropy),
        is_top1=spread(log_softmax.argmax(1) == labels[mask]),
        label_mask=mask,
    )
