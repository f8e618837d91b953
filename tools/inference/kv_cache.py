"""A KV cache around the trainer's model, which knows nothing of it. An exported model has a copy of this.

The model looks back only through two of its kernels, `attention` and `previous`, and through the hashes of its batch.
So each new token takes the model's own forward pass, alone, with those two answering from what earlier calls left.
The copy pointer reads only the final states, so its keys are kept beside those.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import train_gpt as tg

from .inputs import Inputs, Runs
from .pointing import mixture_logits
from .settling import settling_model
from .subclassing import KernelsMixin, with_mixin


class Past(NamedTuple):
    """What a text has left behind. It is never changed, so several continuations can share one."""

    state: Tensor  # (1, d), the final hidden state of the last token
    entries: list[Tensor]  # in the order of the calls: a last row for `previous`; keys and values for `attention`
    passes: int  # of the loop, that `entries` covers
    passes_used: int  # by the last token, which may be fewer with --loop-until
    pointer_keys: Tensor | None  # of the positions that the last token may copy from, and then its own


def _last(x: Tensor, count: int) -> Tensor:
    return x[max(0, len(x) - count) :]


class _Recording(KernelsMixin):
    """For a whole text. It computes as the model's kernels do, and keeps what the next token can see."""

    entries: list[Tensor]

    def previous(self, x: Tensor) -> Tensor:
        self.entries.append(x[-1:].clone())
        return super().previous(x)

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> tg.Attend:
        plain_attend = super().attention(cu_seqlens, length, max_seqlen, window)
        in_reach = min(window, length - int(cu_seqlens[-2]))  # of the last document

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.entries += [_last(x, in_reach).clone() for x in (k, v)]
            return plain_attend(q, k, v)

        return attend


class _Continuing(KernelsMixin):
    """For one new token, which is two positions to paired heads."""

    earlier: Iterator[Tensor]
    entries: list[Tensor]
    starts_document: bool

    def previous(self, x: Tensor) -> Tensor:
        self.entries.append(x)
        return next(self.earlier)

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> tg.Attend:
        def extended(new: Tensor) -> Tensor:
            old = _last(next(self.earlier), 0 if self.starts_document else window)
            self.entries.append(torch.cat((old, new)))
            return self.entries[-1]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = extended(k), extended(v)
            visible = None  # to one position, all that is kept
            if length > 1:
                old = len(k) - length
                visible = torch.ones(length, len(k), dtype=torch.bool, device=k.device).tril(old).triu(old - window)
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # (1, H, positions, D)
            return F.scaled_dot_product_attention(q, k, v, visible, scale=1.0)[0].transpose(0, 1)

        return attend


def _last_position(batch: tg.Batch, position: int) -> tg.Batch:
    """A batch of the last token alone, with the hashes that the tokens before it gave it."""
    return batch._replace(
        tokens=batch.tokens._replace(inverse=batch.tokens.inverse[-1:]),
        position=batch.position.new_tensor([position]),
        cu_seqlens=batch.cu_seqlens.new_tensor([0, 1]),
        max_seqlen=1,
        hash_rows=batch.hash_rows._replace(inverse=batch.hash_rows.inverse[-1:]),
        hash_signs=batch.hash_signs[-1:],
    )


class Decoder:
    """Runs a model over a text that grows by one token at a time."""

    def __init__(self, model: tg.GPT, inputs: Callable[[Runs], Inputs], loop_until: float | None = None) -> None:
        self.model = model
        self.inputs = inputs
        self.loop_until = loop_until

    def advance(self, tokens: Sequence[int], past: Past | None) -> Past:
        """`past` is what this returned for all of the tokens but the last, or None."""
        if past is None:
            return self.prefill(tokens)
        tail, plan, tables = self.inputs([[*tokens[-tg.LONGEST_HASH :], 0]])
        batch = _last_position(tail, len(tokens) - 1)
        starts_document = tokens[-1] == self.model.config.start_token
        entries: list[Tensor] = []
        model = with_mixin(
            self.model, _Continuing, earlier=iter(past.entries), entries=entries, starts_document=starts_document
        )
        if self.loop_until is None:
            return self._continued(tokens, past, model(batch, plan, tables), entries)

        model, settling = settling_model(model, batch, self.loop_until, 0 if starts_document else past.passes_used)
        state = model(batch, plan._replace(loop_passes=past.passes), tables)
        if settling.unsettled and past.passes < plan.loop_passes:
            return self.prefill(tokens)  # the new token needs a pass for which the earlier ones have no keys
        return self._continued(tokens, past, state, entries)._replace(passes_used=int(settling.passes_used))

    def _continued(self, tokens: Sequence[int], past: Past, state: Tensor, entries: list[Tensor]) -> Past:
        keys, config = past.pointer_keys, self.model.config
        if self.model.pointer and keys is not None:
            trainer = sys.modules[type(self.model).__module__]  # it may be a fork
            lookback = trainer.pointer_lookback(config, len(tokens) - 1, training=False)
            _, own_key, _ = self.model.pointer.project(state)
            keys = torch.cat((_last(keys, 0 if tokens[-1] == config.start_token else lookback), own_key))
        return past._replace(state=state, entries=entries, pointer_keys=keys)

    def prefill(self, tokens: Sequence[int]) -> Past:
        batch, plan, tables = self.inputs([[*tokens, 0]])
        entries: list[Tensor] = []
        model = with_mixin(self.model, _Recording, entries=entries)
        if self.loop_until is None:
            states = model(batch, plan, tables)
            passes = passes_used = plan.loop_passes
        else:
            model, settling = settling_model(model, batch, self.loop_until)
            states = model(batch, plan, tables)
            passes, passes_used = int(settling.passes_used.max()), int(settling.passes_used[-1])
        keys = None
        if model.pointer and batch.reach:
            _, keys, _ = model.pointer.project(states[int(batch.reach.earliest[-1]) :])
        return Past(states[-1:].clone(), entries, passes, passes_used, keys)

    def logits(self, tokens: Sequence[int], past: Past) -> Tensor:
        """Of the token after these, (1, V). `past` is what `advance` returned for them."""
        if past.pointer_keys is None:
            return self.model.logits(past.state)
        keys = past.pointer_keys[:-1]
        in_reach = torch.tensor(tokens[-len(keys) - 1 : -1], dtype=torch.int64, device=keys.device)
        visible = torch.ones(1, len(keys), dtype=torch.bool, device=keys.device)
        return mixture_logits(self.model, past.state, keys, in_reach, visible)


@torch.no_grad()
def cache_problem(decoder: Decoder) -> str | None:
    """Why the cache cannot stand in for this model's forward pass, if it cannot: a fork may look back in other ways."""
    # A text that outgrows the short window, and has a document start among its last, cached tokens.
    config = decoder.model.config
    _, plan, _ = decoder.inputs([[0, 0]])
    prompt_length = min(plan.window_tokens["short"], 1024) + 2 * tg.LONGEST_HASH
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
