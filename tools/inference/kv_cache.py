"""A KV cache around the trainer's model, which knows nothing of it. An exported model has a copy of this.

The model looks back only through its kernels for attention and `previous`, and through the hashes of its batch.
So the new tokens of n texts take one forward pass of the model's own, with those answering from earlier calls.
The copy pointer reads only the final states, so its keys are kept beside those.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import train_gpt as tg

from .inputs import Inputs, Runs
from .pointing import mixture_logits
from .settling import settling_model
from .subclassing import KernelsMixin, with_mixin

Texts = Sequence[Sequence[int]]


class Past(NamedTuple):
    """What n texts have left behind. Each tensor has a row for each text, and its positions end at the last token."""

    states: Tensor  # (n, d), the final hidden states of the last tokens
    entries: list[Tensor]  # in the order of the calls: last rows for `previous`; keys and values for `attention`
    in_document: list[int]  # how many tokens of its document precede each last token
    passes: int  # of the loop, that `entries` covers
    passes_used: int  # by the last token, which may be fewer with --loop-until
    pointer_keys: Tensor | None  # of the positions that the last tokens may copy from, and then their own

    def of_texts(self, rows: list[int]) -> "Past":
        """In another order, or with some repeated, as beams need."""
        return self._replace(
            states=self.states[rows],
            entries=[entry[rows] for entry in self.entries],
            in_document=[self.in_document[row] for row in rows],
            pointer_keys=None if self.pointer_keys is None else self.pointer_keys[rows],
        )


def _last(x: Tensor, count: int) -> Tensor:
    """(n, positions, ...) -> the last `count` positions."""
    return x[:, max(0, x.shape[1] - count) :]


def _before(x: Tensor, ends: Tensor, count: int) -> Tensor:
    """(T, ...) -> (n, count, ...): the rows before each end. Those that a shorter text lacks mean nothing."""
    return x[(ends[:, None] + torch.arange(-count, 0, device=ends.device)).clamp(min=0)]


class _Recording(KernelsMixin):
    """For whole texts, end to end. It computes as the model's kernels do, and keeps what the next tokens can see."""

    entries: list[Tensor]
    ends: Tensor  # (n,)
    total: int  # tokens
    longest_document: int  # of the texts' last ones

    def previous(self, x: Tensor) -> Tensor:
        self.entries.append(x[self.ends - 1])
        return super().previous(x)

    def _recording(self, plain_attend: Callable[..., Any], length: int, window: int) -> Callable[..., Any]:
        stretch = length // self.total  # a token is two positions to paired heads
        in_reach = min(window, stretch * self.longest_document)

        def attend(q: Tensor, k: Tensor, v: Tensor, *score_mod: Any) -> Any:
            self.entries += [_before(x, stretch * self.ends, in_reach) for x in (k, v)]
            return plain_attend(q, k, v, *score_mod)

        return attend

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> tg.Attend:
        return self._recording(super().attention(cu_seqlens, length, max_seqlen, window), length, window)

    def flex_attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Callable[..., Any]:
        return self._recording(super().flex_attention(cu_seqlens, length, max_seqlen, window), length, window)


class _Continuing(KernelsMixin):
    """For one new token of each text."""

    earlier: Iterator[Tensor]
    entries: list[Tensor]
    in_document: list[int]  # as in Past, of the new tokens

    def previous(self, x: Tensor) -> Tensor:
        self.entries.append(x)
        return next(self.earlier)

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> tg.Attend:
        texts = len(self.in_document)
        stretch = length // texts
        kept = min(window, stretch * max(self.in_document))

        # Positions count from each text's first new one.
        key = torch.arange(-kept, stretch, device=cu_seqlens.device)
        query = key[kept:, None]
        document_start = -stretch * key.new_tensor(self.in_document).view(-1, 1, 1, 1)
        visible = (document_start <= key) & (query - window <= key) & (key <= query)  # (n, 1, queries, keys)

        def extended(new: Tensor) -> Tensor:
            self.entries.append(torch.cat((_last(next(self.earlier), kept), new), 1))
            return self.entries[-1]

        def attend(q: Tensor, k: Tensor, v: Tensor, score_mod: Any = None) -> Any:
            q, k, v = (x.unflatten(0, (texts, stretch)) for x in (q, k, v))
            q, k, v = (x.transpose(1, 2) for x in (q, extended(k), extended(v)))  # (n, H, positions, D)
            if score_mod is None:
                return F.scaled_dot_product_attention(q, k, v, visible, scale=1.0).transpose(1, 2).flatten(0, 1)
            y_and_log_z = tg.softmax_attention(q, k, v, score_mod, query[:, 0], key, visible)
            return [x.transpose(1, 2).flatten(0, 1) for x in y_and_log_z]

        return attend

    def flex_attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Callable[..., Any]:
        return self.attention(cu_seqlens, length, max_seqlen, window)


def _ends(batch: tg.Batch) -> Tensor:
    return batch.position.new_tensor(list(itertools.accumulate(batch.lengths)))


def _last_positions(tails: tg.Batch, texts: Texts) -> tg.Batch:
    """A batch of each text's last token alone, with the hashes that the tokens before it gave it."""
    last = _ends(tails) - 1
    return tails._replace(
        tokens=tails.tokens._replace(inverse=tails.tokens.inverse[last]),
        position=tails.position.new_tensor([len(text) - 1 for text in texts]),
        cu_seqlens=tails.cu_seqlens.new_tensor(range(len(texts) + 1)),
        max_seqlen=1,
        hash_rows=tails.hash_rows._replace(inverse=tails.hash_rows.inverse[last]),
        hash_signs=tails.hash_signs[last],
    )


class Decoder:
    """Runs a model over texts that each grow by one token at a time. With `loop_until` it takes only one text.

    `whole` must be as in `inputs`: see model_inputs.
    """

    def __init__(
        self, model: tg.GPT, inputs: Callable[[Runs], Inputs], loop_until: float | None = None, whole: bool = False
    ) -> None:
        self.model = model
        self.inputs = inputs
        self.loop_until = loop_until
        self.start = -1 if whole else model.config.start_token  # the token at which attention stops

    def advance(self, texts: Texts, past: Past | None) -> Past:
        """`past` is what this returned for the same texts without their last tokens, or None."""
        if past is None:
            return self.prefill(texts)
        tails, plan, tables = self.inputs([[*text[-tg.LONGEST_HASH :], 0] for text in texts])
        batch = _last_positions(tails, texts)
        counts = zip(texts, past.in_document, strict=True)
        in_document = [0 if text[-1] == self.start else count + 1 for text, count in counts]
        entries: list[Tensor] = []
        model = with_mixin(
            self.model, _Continuing, earlier=iter(past.entries), entries=entries, in_document=in_document
        )

        passes_used = past.passes_used
        if self.loop_until is None:
            states = model(batch, plan, tables)
        else:
            model, settling = settling_model(model, batch, self.loop_until, passes_used if in_document[0] else 0)
            states = model(batch, plan._replace(loop_passes=past.passes), tables)
            if settling.unsettled and past.passes < plan.loop_passes:
                return self.prefill(texts)  # the new token needs a pass for which the earlier ones have no keys
            passes_used = int(settling.passes_used)

        keys = past.pointer_keys
        if model.pointer and keys is not None:
            _, own_keys, _ = model.pointer.project(states)
            keys = torch.cat((_last(keys, max(self._reaches(texts, in_document))), own_keys[:, None]), 1)
        return Past(states, entries, in_document, past.passes, passes_used, keys)

    def prefill(self, texts: Texts) -> Past:
        batch, plan, tables = self.inputs([[*text, 0] for text in texts])
        ends = _ends(batch)
        in_document = [[*reversed(text[1:]), self.start].index(self.start) for text in texts]
        entries: list[Tensor] = []
        sizes = dict(ends=ends, total=len(batch.position), longest_document=max(in_document) + 1)
        model = with_mixin(self.model, _Recording, entries=entries, **sizes)
        if self.loop_until is None:
            states = model(batch, plan, tables)
            passes = passes_used = plan.loop_passes
        else:
            model, settling = settling_model(model, batch, self.loop_until)
            states = model(batch, plan, tables)
            passes, passes_used = int(settling.passes_used.max()), int(settling.passes_used[-1])
        keys = None
        if model.pointer:
            keys = _before(model.pointer.project(states)[1], ends, max(self._reaches(texts, in_document)) + 1)
        return Past(states[ends - 1], entries, in_document, passes, passes_used, keys)

    def _reaches(self, texts: Texts, in_document: list[int]) -> list[int]:
        """How many tokens before its last each text may copy from."""
        lookbacks = [tg.pointer_lookback(self.model.config, len(text) - 1, training=False) for text in texts]
        return list(map(min, lookbacks, in_document))

    def logits(self, texts: Texts, past: Past) -> Tensor:
        """Of the token after each text, (n, V). `past` is what `advance` returned for them."""
        if past.pointer_keys is None:
            return self.model.logits(past.states)
        keys = past.pointer_keys[:, :-1]
        count = keys.shape[1]
        reaches = self._reaches(texts, past.in_document)
        in_reach = [
            [*[0] * (count - reach), *text[-reach - 1 : -1]] for text, reach in zip(texts, reaches, strict=True)
        ]
        tokens = torch.tensor(in_reach, dtype=torch.int64, device=keys.device)
        visible = torch.arange(count, 0, -1, device=keys.device) <= tokens.new_tensor(reaches)[:, None]
        return mixture_logits(self.model, past.states, keys, tokens, visible)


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
    texts = tokens, tokens[tg.LONGEST_HASH :]  # a second one, since a fork's may mix the rows of a batch
    expected = torch.stack([decoder.model(*decoder.inputs([[*text, 0]]))[-7:].float() for text in texts], 1)

    past = None
    states = []
    try:
        for missing in range(6, -1, -1):
            past = decoder.advance([text[: len(text) - missing] for text in texts], past)
            states.append(past.states)
    except Exception as problem:  # a fork may call attention in any way
        return f"it fails on this model: {type(problem).__name__}"
    error = float((torch.stack(states) - expected).norm() / expected.norm())
    tolerance = 1e-4 if decoder.model.head.dtype == torch.float32 else 0.05
    return None if error < tolerance else f"it differs from this model's forward pass by {error:.2g}"
