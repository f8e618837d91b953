"""A KV cache around the trainer's model, which knows nothing of it. An exported model has a copy of this.

For each new token the model's own forward pass runs on the last four, with `kernels.attention` replaced by one that
reads earlier keys and values from the cache. The three old tokens are there for all else that looks back: the partial
key offset reads token t - 1, and the smear gate and the trigram hash of that one reach back to t - 3.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import train_gpt as tg

from .inputs import _Inputs, _Runs
from .settling import _Settling

_TAIL = 4  # tokens in a cached forward pass, the new one included

_Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_Reach = tuple[int, int]  # of a kind of attention: its positions per token (2 with paired heads), and its window


class _Past(NamedTuple):
    """What a text has left behind. It is never changed, so several continuations can share one."""

    state: Tensor  # (1, d), the final hidden state of the last token
    entries: list[Tensor]  # k, v, k, v, ... of each call of attention, so of each pass too: (1, H, positions, D)
    reaches: list[_Reach]
    document_starts: Tensor  # for each token of the tail, the position where its document starts
    passes: int  # of the loop, that `entries` covers
    passes_used: Tensor | None  # with --loop-until: by each token of the tail


def _heads_first(x: Tensor) -> Tensor:
    """(positions, H, D) -> (1, H, positions, D)."""
    return x.transpose(0, 1)[None]


def _kept(reach: _Reach) -> int:
    """How many old positions the tail can see. Those before them are dropped."""
    stretch, window = reach
    return window + (_TAIL - 1) * stretch


def _bias(reach: _Reach, length: int, document_starts: Tensor) -> Tensor:
    """(the tail's queries, keys). Position i sees j when 0 <= i - j <= window and both are in one document."""
    stretch, window = reach
    oldest = max(0, (length - 1) * stretch - _kept(reach))
    key = torch.arange(oldest, length * stretch, device=document_starts.device)
    query = key[-_TAIL * stretch :, None]
    start = stretch * document_starts.repeat_interleave(stretch)[:, None]
    visible = (torch.maximum(start, query - window) <= key) & (key <= query)
    return torch.where(visible, 0.0, -math.inf)


class _Recording:
    """Stands in for `kernels.attention` on a whole text: the trainer's own, but it keeps the keys and values."""

    def __init__(self, plain: Callable[..., _Attend], tokens: int) -> None:
        self.plain = plain
        self.tokens = tokens
        self.entries: list[Tensor] = []
        self.reaches: list[_Reach] = []

    def __call__(self, documents: Tensor, length: int, longest: int, window: int, scale: float) -> _Attend:
        plain_attend = self.plain(documents, length, longest, window, scale)
        reach = length // self.tokens, window
        self.reaches.append(reach)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.entries += [_heads_first(x[-_kept(reach) :]).clone() for x in (k, v)]
            return plain_attend(q, k, v)

        return attend


class _Continuing:
    """Stands in for `kernels.attention` on the tail, where only the last token's keys and values are new."""

    def __init__(self, earlier: Sequence[Tensor], biases: dict[_Reach, Tensor]) -> None:
        self.earlier = iter(earlier)
        self.biases = biases
        self.entries: list[Tensor] = []

    def __call__(self, documents: Tensor, length: int, longest: int, window: int, scale: float) -> _Attend:
        stretch = length // _TAIL
        reach = stretch, window

        def extended(x: Tensor) -> Tensor:
            old = next(self.earlier)[:, :, -_kept(reach) :]
            self.entries.append(torch.cat((old, _heads_first(x[-stretch:])), 2))
            return self.entries[-1]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            bias = self.biases[reach]
            y = F.scaled_dot_product_attention(_heads_first(q), extended(k), extended(v), bias, scale=scale)
            return y[0].transpose(0, 1)

        return attend


def _with_attention(model: tg.GPT, attention: Callable[..., _Attend]) -> Any:
    """A shallow copy, which shares the weights."""
    changed = copy.copy(model)
    changed.kernels = copy.copy(model.kernels)
    changed.kernels.attention = attention
    return changed


def _document_starts(batch: tg.Batch) -> Tensor:
    """(T,): where each token's document starts."""
    return batch.documents[:-1].long().repeat_interleave(batch.documents.diff().long())


class _Decoder:
    """Runs a model over a text that grows by one token at a time."""

    def __init__(self, model: tg.GPT, inputs: Callable[[_Runs], _Inputs], loop_until: float | None = None) -> None:
        self.model = model
        self.inputs = inputs
        self.loop_until = loop_until

    def advance(self, tokens: Sequence[int], past: _Past | None) -> _Past:
        """`past` is what this returned for all of the tokens but the last, or None."""
        if past is None or len(tokens) <= _TAIL:
            return self.prefill(tokens)
        batch, plan, fetched = self.inputs([[*tokens[-_TAIL:], 0]])
        offset = len(tokens) - _TAIL
        batch = batch._replace(position=batch.position + offset)
        starts = _document_starts(batch)
        starts = torch.where(starts == 0, past.document_starts[1], starts + offset)  # the first may have begun earlier
        biases = {reach: _bias(reach, len(tokens), starts).to(self.model.head.dtype) for reach in past.reaches}
        if self.loop_until is None or past.passes_used is None:
            state, *entries = self.run_tail((batch, plan, fetched), past.entries, biases)
            return past._replace(state=state, entries=entries, document_starts=starts)

        attention = _Continuing(past.entries, biases)
        model = _with_attention(self.model, attention)
        model.run_loop = settling = _Settling(model.loop_pass, batch, self.loop_until, known=past.passes_used[1:])
        state = model(batch, plan._replace(loop_passes=past.passes), fetched)[-1:]
        if settling.unsettled and past.passes < plan.loop_passes:
            return self.prefill(tokens)  # the new token needs a pass for which the earlier ones have no keys
        return _Past(state, attention.entries, past.reaches, starts, past.passes, settling.passes_used)

    def run_tail(self, inputs: _Inputs, entries: Sequence[Tensor], biases: dict[_Reach, Tensor]) -> Sequence[Tensor]:
        """The last token's state, then the new entries."""
        attention = _Continuing(entries, biases)
        states = _with_attention(self.model, attention)(*inputs)
        return states[-1:], *attention.entries

    def prefill(self, tokens: Sequence[int]) -> _Past:
        batch, plan, fetched = self.inputs([[*tokens, 0]])
        attention = _Recording(self.model.kernels.attention, len(tokens))
        model = _with_attention(self.model, attention)
        if self.loop_until is not None:
            model.run_loop = _Settling(model.loop_pass, batch, self.loop_until)
        state = model(batch, plan, fetched)[-1:].clone()
        starts = _document_starts(batch)[-_TAIL:]
        if self.loop_until is None:
            return _Past(state, attention.entries, attention.reaches, starts, plan.loop_passes, None)
        used = model.run_loop.passes_used
        return _Past(state, attention.entries, attention.reaches, starts, int(used.max()), used[-_TAIL:])


@torch.no_grad()
def _cache_problem(decoder: _Decoder, config: tg.Config) -> str | None:
    """Why the cache cannot stand in for this model's forward pass, if it cannot: a fork may look back in other ways."""
    # A text that outgrows the short window, and has a document start among its last, cached tokens.
    _, plan, _ = decoder.inputs([[0, 0]])
    prompt_length = min(plan.window_tokens["short"], 1024) + 2 * _TAIL
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (prompt_length + 6,), generator=random, device="cpu").tolist()
    tokens[-3] = config.start_token
    expected = decoder.model(*decoder.inputs([[*tokens, 0]]))[prompt_length - 1 :].float()

    past = None
    states = []
    try:
        for length in range(prompt_length, len(tokens) + 1):
            past = decoder.advance(tokens[:length], past)
            states.append(past.state)
    except Exception as problem:  # a fork may call attention in any way
        return f"it fails on this model: {type(problem).__name__}"
    error = float((torch.cat(states) - expected).norm() / expected.norm())
    tolerance = 1e-4 if decoder.model.head.dtype == torch.float32 else 0.05
    return None if error < tolerance else f"it differs from this model's forward pass by {error:.2g}"
