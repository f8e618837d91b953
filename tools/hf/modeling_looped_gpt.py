"""The trainer's GPT as a Hugging Face transformers model. export.py puts this file beside the weights.

Nothing of the model is defined here: this only turns padded batches into the trainer's flat runs of tokens, and back.
"""

import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

import train_gpt as tg
from looped_nanogpt.kernels.attention import blocked_attention

from ..inference.inputs import Inputs, Runs, model_inputs
from ..inference.kv_cache import Decoder, Past, cache_problem
from ..inference.pointing import logits_at
from ..inference.subclassing import KernelsMixin, with_mixin
from .linear_modules import lent_back, move_into_modules
from .resizing import resize_vocabulary
from .trl_support import TokenScores, is_fused_forward, token_scores


class LoopedGPTConfig(PreTrainedConfig):
    """`settings` are the run's, and `step` is the checkpoint's: windows and RoPE's frequencies depend on it.

    `loop_passes` is how often the looped span runs. It may be changed at any time.
    `edited_kernel` names a fork's edit, if there is one, for which the KV cache and blocked attention step aside.
    """

    model_type = "looped_gpt"

    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        step: int = 0,
        loop_passes: int = 1,
        edited_kernel: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.settings = settings or {}
        self.step = step
        self.loop_passes = loop_passes
        self.edited_kernel = edited_kernel
        super().__init__(**kwargs)


@dataclass
class _Generation:
    """The KV cache of one call of `generate`. Its rows are looked up by text, so beams need no reordering."""

    texts: list[tuple[int, ...]] = field(default_factory=list)
    past: Past | None = None

    def past_of(self, texts: list[tuple[int, ...]]) -> Past | None:
        if texts == self.texts or self.past is None:
            return self.past
        rows = {text: row for row, text in enumerate(self.texts)}
        return self.past.of_texts([rows[text] for text in texts]) if rows.keys() >= set(texts) else None


class _BlockedKernels(tg.CompiledKernels):
    """The script's plain attention takes time and memory with the square of a text's length."""

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> tg.Attend:
        return blocked_attention(cu_seqlens, length, max_seqlen, window)


class _Recomputing(KernelsMixin):
    """Activation checkpointing, of the MLPs alone: the rest of a layer reads what earlier ones have left behind."""

    def mlp(self, mlp: tg.MLP, x: Tensor) -> Tensor:
        return checkpoint(super().mlp, copy.copy(mlp), x, use_reentrant=False)  # the copy keeps the lent matrices


def _first_tokens(real: Tensor, position_ids: Tensor | None) -> Tensor:
    """(B, T): where a text begins. TRL packs several in one row, and lets their positions start again."""
    first = real & (real.cumsum(1) == 1)
    if position_ids is not None:
        positions = position_ids.expand_as(real)[real]
        first[real] |= positions <= positions.roll(1)
    return first


@contextlib.contextmanager
def _recording_inputs(blocks: Any) -> Iterator[dict[nn.Module, Tensor]]:
    """The residual stream as each of these layers gets it: a looped one, on its last pass."""
    inputs: dict[nn.Module, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, args: inputs.update({block: args[0]})))
        yield inputs


class LoopedGPTForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LoopedGPTConfig
    base_model_prefix = "gpt"
    _no_split_modules = ["GPT"]  # later layers read earlier ones, so it stays on one device
    supports_gradient_checkpointing = True
    gradient_checkpointing = False

    def __init__(self, config: LoopedGPTConfig) -> None:
        super().__init__(config)
        settings = tg.config_from_data(config.settings, "config.json")
        self.plan = tg.validation_plan(settings, config.step)._replace(tied=False)  # a checkpoint holds both tables

        # transformers builds models on the meta device, where a fork's constants would have no values.
        # So only the n-gram table is left to it: split over as many ranks as it has rows, it starts with one.
        kind = tg.CompiledKernels if config.edited_kernel else _BlockedKernels
        kernels = kind(torch.device("cpu"), torch.get_default_dtype())  # from_pretrained sets that dtype
        with kernels.device:
            self.gpt = tg.GPT(settings, kernels, settings.ngram_rows)
        if self.gpt.ngram:
            self.gpt.ngram.table = nn.Parameter(torch.zeros(settings.ngram_rows, self.gpt.ngram.table.shape[1]))
        if settings.recipe.token_classes:
            self.gpt.register_buffer("token_classes", torch.arange(settings.padded_vocab))
        for module in self.gpt.modules():
            module._non_persistent_buffers_set.clear()  # transformers would blank them, so they are saved too

        groups = settings.recipe.groups
        names = [name for name, _ in self.gpt.named_parameters()]
        float32 = {name for name in names if tg.group_of(name, groups).float32}
        self._moved = move_into_modules(self.gpt)
        self._float32 = [f"gpt.{name}" for name, _ in self.gpt.named_parameters() if name in float32]
        self._keep_in_fp32_modules_strict = self._float32
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """GPT has done that."""

    @property
    def settings(self) -> tg.Config:
        return self.gpt.config

    @property
    def vocab_size(self) -> int:
        """The ids that are tokens. The tables, and so config.vocab_size, have padding beyond those."""
        return self.settings.vocab_size

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name == "forward" and is_fused_forward(value)):
            super().__setattr__(name, value)

    def get_input_embeddings(self) -> nn.Module:
        return self.gpt.get_submodule("embed_tokens")

    def set_input_embeddings(self, value: nn.Module) -> None:
        if value.weight.shape != self.get_input_embeddings().weight.shape:
            raise ValueError("several tables have a row for each token, so use resize_token_embeddings")
        self.gpt.add_module("embed_tokens", value)

    def get_output_embeddings(self) -> nn.Module:
        return self.gpt.get_submodule("lm_head")

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Module:
        """The tables are always padded to a multiple of 128, and new rows always start at the mean of the others."""
        if new_num_tokens is not None and new_num_tokens != self.settings.vocab_size:
            settings = resize_vocabulary(self.gpt, new_num_tokens)
            self.config.settings |= {"vocab_size": settings.vocab_size, "document_start": settings.start_token}
            self.config.vocab_size = settings.padded_vocab
            self.generation_config.suppress_tokens = list(range(settings.vocab_size, settings.padded_vocab)) or None
        return self.get_input_embeddings()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Behind `.to` and `.bfloat16`: what the trainer keeps in float32 stays so."""
        before = {name: self.get_parameter(name).data for name in self._float32}
        super()._apply(*args, **kwargs)
        for name, values in before.items():
            parameter = self.get_parameter(name)
            if parameter.element_size() < values.element_size():
                parameter.data = values.to(parameter.device)
        return self

    def _inputs(self) -> Callable[[Runs], Inputs]:
        """A function from runs of tokens to GPT's arguments, wherever the model has been moved to by now."""
        passes = self.config.loop_passes
        most = tg.LIMITS["loop_passes"]
        if not (isinstance(passes, int) and 1 <= passes <= most):
            raise ValueError(f"loop_passes is {passes!r}; it must be a whole number, at least 1 and at most {most}")
        self.gpt.kernels.device = self.gpt.head.device
        self.gpt.kernels.dtype = self.gpt.head.dtype
        loader = tg.Loader(self.settings, tg.World(self.gpt.head.device))
        if self.settings.recipe.token_classes:
            loader.classes = self.gpt.get_buffer("token_classes").cpu().numpy()
        return functools.partial(model_inputs, loader, self.gpt, self.plan._replace(loop_passes=passes), whole=True)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        generation: _Generation | None = None,
        position_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput | TokenScores | tuple[Tensor, ...]:
        """input_ids, attention_mask and labels: (B, T) -> logits: (B, T, V), or those of the last `logits_to_keep`.

        Padding may be anywhere: it is taken out before the model runs, and its logits mean nothing. A row is one text,
        whatever tokens it has, unless its position_ids start again.
        """
        if kwargs.get("output_attentions"):
            raise ValueError("this model has no attention weights to output: its kernels never store them")
        for name in ("inputs_embeds", "past_key_values"):
            if kwargs.get(name) is not None:
                raise ValueError(f"this model takes no {name}: it needs the ids of the whole text")
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if real.shape != input_ids.shape or not real.any():
            raise ValueError("attention_mask must have the shape of input_ids, and leave at least one token")
        input_ids = self._known_ids(input_ids, real)
        first = _first_tokens(real, position_ids)
        spare_start = self._spare_starts(input_ids, real, first)
        real = real & ~spare_start
        first = (first & real) | spare_start.roll(1, 1)

        wants_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        # The model casts for itself, where it must.
        with torch.autocast(input_ids.device.type, enabled=False), lent_back(self._moved):
            logits, hidden_states = self._run(input_ids, real, first, logits_to_keep, generation, wants_states)
        spare_start = spare_start[:, -logits.shape[1] :, None]
        if spare_start.any():  # what follows it is the true start, which is no text, and so costs nothing
            is_start = torch.arange(logits.shape[-1], device=logits.device) == self.settings.start_token
            logits = torch.where(spare_start, torch.where(is_start, 0, -1e4).to(logits.dtype), logits)

        if labels is not None:
            scored = real & real.roll(1, 1) & ~first  # a label counts if a real token of its own text predicts it
            labels = labels.masked_fill(~scored, -100)
        if kwargs.get("fused_lm_head"):
            if labels is None or any(kwargs.get(name) is not None for name in ("support_ids", "score_ids")):
                raise ValueError("under TRL this model scores only its labels")
            return token_scores(logits, labels, kwargs.get("num_items_in_batch"))
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        output = CausalLMOutput(loss=loss, logits=logits, hidden_states=hidden_states)
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _known_ids(self, input_ids: Tensor, real: Tensor) -> Tensor:
        """`generate` fills a finished text with the padding token, which may have no row. Any other must have one."""
        unknown = input_ids >= self.settings.vocab_size
        if (unknown & real & (input_ids != self.config.pad_token_id)).any():
            raise ValueError("the tokenizer has new tokens; call model.resize_token_embeddings(len(tokenizer))")
        return input_ids.masked_fill(unknown, self.settings.start_token)

    def _run(
        self, input_ids: Tensor, real: Tensor, first: Tensor, logits_to_keep: int, generation: _Generation | None,
        wants_states: bool,
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:  # fmt: skip
        """The logits, and the hidden states if they are wanted."""
        tokens = input_ids[real].tolist()
        starts = first[real].nonzero()[:, 0].tolist()
        texts = [tuple(tokens[start:end]) for start, end in itertools.pairwise([*starts, len(tokens)])]
        a_text_each = bool((first.sum(1) == 1).all())
        if generation is not None and logits_to_keep == 1 and a_text_each and not wants_states:
            decoder = Decoder(self.gpt, self._inputs(), whole=True)
            generation.past = decoder.advance(texts, generation.past_of([text[:-1] for text in texts]))
            generation.texts = texts
            return decoder.logits(texts, generation.past)[:, None], None

        batch, plan, tables = self._inputs()([(*text, 0) for text in texts])
        model = with_mixin(self.gpt, _Recomputing) if self.gradient_checkpointing and self.training else self.gpt
        with _recording_inputs(model.blocks if wants_states else []) as layer_inputs:
            states = model(batch, plan, tables)
        position = (real.flatten().cumsum(0) - 1).clamp(min=0).view_as(real).to(states.device)  # padding repeats one
        hidden_states = tuple(x[position] for x in (*layer_inputs.values(), states)) if wants_states else None
        position = position[:, -logits_to_keep:]
        return logits_at(self.gpt, states, batch, position.flatten()).unflatten(0, position.shape), hidden_states

    def _spare_starts(self, input_ids: Tensor, real: Tensor, first: Tensor) -> Tensor:
        """(B, T): the first token of each text that begins with two document starts.

        For perplexity, lm-eval puts a start before the tokenizer's own. The two count as one.
        """
        is_start = real & (input_ids == self.settings.start_token)
        before_a_start = F.pad((is_start & ~first)[:, 1:], (0, 1))
        return first & is_start & before_a_start

    @functools.cached_property
    def _cache_works(self) -> bool:
        problem = self.config.edited_kernel or cache_problem(Decoder(self.gpt, self._inputs(), whole=True))
        if problem:
            warnings.warn(f"not using the KV cache ({problem})", stacklevel=2)
        return problem is None

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, with this model's KV cache in place of the library's."""
        wanted = kwargs.pop("use_cache", getattr(generation_config, "use_cache", None)) is not False
        if generation_config is None:
            kwargs["use_cache"] = False
        else:
            generation_config = copy.deepcopy(generation_config)
            generation_config.use_cache = False
        with torch.no_grad(), lent_back(self._moved):  # so that an adapter's matrices are worked out only once
            if wanted and self._cache_works:
                kwargs["generation"] = _Generation()
            return super().generate(inputs, generation_config, *args, **kwargs)
