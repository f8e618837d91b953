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
_Entry = tuple[Tensor, Tensor]  # the keys and values of one call of attention, each (positions, H, D)


class _Past(NamedTuple):
    """What a text has left behind. It is never changed, so several continuations can share one."""

    state: Tensor  # (1, d), the final hidden state of the last token
    entries: list[_Entry]  # in the order of the calls, so each pass of the loop has its own
    document_starts: Tensor  # for each token of the tail, the position where its document starts
    passes: int  # of the loop, that `entries` covers
    passes_used: Tensor | None  # with --loop-until: by each token of the tail


class _Attention:
    """Stands in for `kernels.attention` in one forward pass, and collects the entries for the next."""

    def __init__(self, plain: Callable[..., _Attend], position: Tensor, starts: Tensor, past: _Past | None) -> None:
        self.plain = plain
        self.end = int(position[-1]) + 1
        self.starts = starts  # of each token's document, (T,)
        self.earlier = iter(past.entries) if past else None
        self.entries: list[_Entry] = []

    def __call__(self, documents: Tensor, length: int, longest: int, window: int, scale: float) -> _Attend:
        stretch = length // len(self.starts)  # paired heads give a token two places in the sequence
        reach = window + _TAIL * stretch  # older keys are never seen again
        if self.earlier is None:
            return self.recording(self.plain(documents, length, longest, window, scale), reach)
        return self.continuing(self.bias(stretch, window, reach), stretch, scale)

    def recording(self, plain_attend: _Attend, reach: int) -> _Attend:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.entries.append((k[-reach:].clone(), v[-reach:].clone()))
            return plain_attend(q, k, v)

        return attend

    def bias(self, stretch: int, window: int, reach: int) -> Tensor:
        """(queries, keys). Position i sees j when 0 <= i - j <= window and both are in one document."""
        end = self.end * stretch
        key = torch.arange(max(0, end - reach), end, device=self.starts.device)
        query = key[-_TAIL * stretch :, None]
        document_start = stretch * self.starts.repeat_interleave(stretch)[:, None]
        visible = (torch.maximum(document_start, query - window) <= key) & (key <= query)
        return torch.where(visible, 0.0, -math.inf)

    def continuing(self, bias: Tensor, stretch: int, scale: float) -> _Attend:
        kept = bias.shape[1] - stretch

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            assert self.earlier is not None
            old_k, old_v = next(self.earlier)
            k = torch.cat((old_k[-kept:], k[-stretch:]))
            v = torch.cat((old_v[-kept:], v[-stretch:]))
            self.entries.append((k, v))
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # (1, H, positions, D)
            y = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=scale)
            return y[0].transpose(0, 1)

        return attend


class _Decoder:
    """Runs a model over a text that grows by one token at a time."""

    def __init__(self, model: tg.GPT, inputs: Callable[[_Runs], _Inputs], loop_until: float | None = None) -> None:
        self.model = model
        self.inputs = inputs
        self.loop_until = loop_until

    def advance(self, tokens: Sequence[int], past: _Past | None) -> _Past:
        """`past` is what this returned for all of the tokens but the last, or None."""
        if len(tokens) <= _TAIL:
            past = None
        shown = tokens[-_TAIL:] if past else tokens
        batch, plan, fetched = self.inputs([[*shown, 0]])
        offset = len(tokens) - len(shown)
        batch = batch._replace(position=batch.position + offset)

        starts = offset + batch.documents[:-1].long().repeat_interleave(batch.documents.diff().long())
        if past:  # the tail's first document may have begun before the tail
            starts = torch.where(starts == offset, past.document_starts[1], starts)

        # Shallow copies share the weights, and leave the caller's model as it is.
        model: Any = copy.copy(self.model)
        model.kernels = copy.copy(model.kernels)
        model.kernels.attention = attention = _Attention(model.kernels.attention, batch.position, starts, past)
        if self.loop_until is None:
            state = model(batch, plan, fetched)[-1:]
            return _Past(state, attention.entries, starts[-_TAIL:], plan.loop_passes, None)

        known = past.passes_used[1:] if past and past.passes_used is not None else None
        model.run_loop = settling = _Settling(model.loop_pass, batch, self.loop_until, known)
        state = model(batch, plan._replace(loop_passes=past.passes) if past else plan, fetched)[-1:]
        if past and settling.unsettled and past.passes < plan.loop_passes:
            return self.advance(tokens, None)  # the new token needs a pass that the earlier ones have no keys for
        passes = past.passes if past else int(settling.passes_used.max())
        return _Past(state, attention.entries, starts[-_TAIL:], passes, settling.passes_used[-_TAIL:])


@torch.no_grad()
def _cache_problem(model: tg.GPT, inputs: Callable[[_Runs], _Inputs], config: tg.Config) -> str | None:
    """Why the cache cannot stand in for this model's forward pass, if it cannot: a fork may look back in other ways."""

    def short_inputs(runs: _Runs) -> _Inputs:
        batch, plan, fetched = inputs(runs)
        return batch, plan._replace(loop_passes=min(2, plan.loop_passes)), fetched

    # A text that outgrows the short window, and has a document start among its last, cached tokens.
    _, plan, _ = inputs([[0, 0]])
    prompt_length = min(plan.window_tokens["short"], 1024) + 2 * _TAIL
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (prompt_length + 6,), generator=random, device="cpu").tolist()
    tokens[-3] = config.start_token
    expected = model(*short_inputs([[*tokens, 0]]))[prompt_length - 1 :].float()

    decoder = _Decoder(model, short_inputs)
    past = None
    states = []
    try:
        for length in range(prompt_length, len(tokens) + 1):
            past = decoder.advance(tokens[:length], past)
            states.append(past.state)
    except Exception as problem:  # a fork may call attention in any way
        return f"it fails on this model: {type(problem).__name__}"
    error = float((torch.cat(states) - expected).norm() / expected.norm())
    tolerance = 1e-4 if model.head.dtype == torch.float32 else 0.05
    return None if error < tolerance else f"it differs from this model's forward pass by {error:.2g}"
