"""What a model predicts, over the whole vocabulary. An exported model has a copy of this.

A loss needs the copy pointer's mixture only at the next token, and so that is all that the trainer works out.
"""

import torch
from torch import Tensor

import train_gpt as tg

_NEVER = -1e4  # the gate's logit. With -inf, an entropy would be NaN


def mixture_logits(model: tg.GPT, states: Tensor, keys: Tensor, tokens: Tensor, visible: Tensor) -> Tensor:
    """The mixture's logits, (n, V), for n states that may each copy the visible ones, (n, m), of m tokens.

    The tokens are (m,) and their keys (m, channels). Or each state has its own, and both start with an axis of n.
    """
    assert model.pointer is not None
    q, _, sink_scores = model.pointer.project(states)
    if keys.ndim == 2:
        weights, sink = tg.pointer_weights(q, keys, sink_scores, visible)
    else:
        weights, sink = torch.vmap(tg.pointer_weights)(q[:, None], keys, sink_scores[:, None], visible[:, None])
        weights, sink = weights[:, 0], sink[:, 0]
    own_logits = model.logits(states)
    softmax = own_logits.softmax(1)
    copied = torch.zeros_like(softmax).scatter_add(1, tokens.long().expand_as(weights), weights.to(softmax))

    gate = model.config.vocab_size
    logits = tg.mixture(softmax, softmax[:, gate, None], copied, sink[:, None]).clamp(min=1e-30).log()
    # This changes no probability. But a repetition penalty divides a logit, and so needs it at its usual height.
    logits = logits + own_logits.logsumexp(1, keepdim=True)
    logits[:, gate] = _NEVER
    return logits


def logits_at(model: tg.GPT, states: Tensor, batch: tg.Batch, positions: Tensor) -> Tensor:
    """The logits of the token after each of these rising positions, from the states of the whole batch."""
    if model.pointer is None or batch.copy_inputs is None:
        return model.logits(states[positions])
    _, keys, _ = model.pointer.project(states)
    parts = []
    for queries in positions.split(256):  # a few at a time, against only the keys in their reach
        earliest = batch.copy_inputs.earliest[queries]
        index = torch.arange(int(earliest[0]), int(queries[-1]), device=states.device)
        visible = (earliest[:, None] <= index) & (index < queries[:, None])
        parts.append(mixture_logits(model, states[queries], keys[index], batch.copy_inputs.tokens[index], visible))
    return torch.cat(parts)
