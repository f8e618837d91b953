"""FastKernels: for each of the script's operations, the fastest way that this run may use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looped_nanogpt.common import autograd_leaves
from looped_nanogpt.kernels.attention import blocked_attention, tuned_flash_attention
from looped_nanogpt.kernels.cpu import adam_step_in_c, attention_in_c, copy_mass_in_c
from looped_nanogpt.kernels.experts import grouped_experts_op
from looped_nanogpt.kernels.fp8 import (
    E4M3,
    E5M2,
    FP8_STATE_SCALE,
    DelayedScales,
    fp8_linear_op,
    fp8_matmul,
    head_to_fp8,
    to_fp8,
    transposed_copy,
)
from looped_nanogpt.kernels.lookup import grad_sums, take_rows
from looped_nanogpt.kernels.loss import (
    LARGEST_FUSED_SOFTCAP,
    gpu_chunk_rows,
    plain_loss,
    split_head_grad,
    split_head_grad_in_fp8,
    triton_loss,
    validation_loss,
)
from looped_nanogpt.kernels.mlp import fp8_mlp_op, fused_mlp_op
from looped_nanogpt.kernels.pointer import tiled_pointer_op
from looped_nanogpt.kernels.qkv import fp8_qkv_op, fp8_qkv_with_rope_op
from looped_nanogpt.kernels.registry import register_operators
from looped_nanogpt.kernels.router import MOST_FUSED_EXPERTS, router_linear_op
from looped_nanogpt.speed.forks import changed_ways, flash_branch_has_changed, is_stock_mlp, refuse_bypassed_edits
from train_gpt import (
    GPT,
    MLP,
    RECORD_88,
    Attend,
    Attention,
    AttentionInputs,
    Batch,
    CompiledKernels,
    CopyInputs,
    Experts,
    Features,
    Fp8Head,
    Kernels,
    Plan,
    Rows,
    Tables,
    Targets,
    World,
    adam_step,
    mark_lengths_dynamic,
    rms,
    targets_at,
    widened,
)


@dataclass(eq=False)
class FastKernels(CompiledKernels):
    """How this run computes. `select_kernels` chooses once, at start-up; the defaults work on any device."""

    fp8_head: Fp8Head = replace(RECORD_88.fp8_head, clip=False)
    assembler: str | None = None  # on a GPU, the version of ptxas that turns every Triton kernel into machine code
    notes: list[str] = field(default_factory=list)  # what was tried, and why it was passed over

    # Each of these, like flash_attention and cuda_graphs, is on only once it has passed its trial.
    triton_loss: bool = False
    flash_attention_3: bool = False
    fp8: bool = False
    fp8_layers: bool = False
    fp8_logits: bool = False
    triton_transpose: bool = False
    triton_mlp: bool = False
    triton_qkv: bool = False
    triton_experts: bool = False
    fp8_experts: bool = False
    triton_pointer: bool = False
    triton_rows: bool = False
    c_kernels: bool = False
    flex: bool = False

    def __post_init__(self) -> None:
        # What adapt_to finds.
        self.changed: set[str] = set()  # the methods of Kernels that a fork has changed
        self.fast_mlps: dict[nn.Module, Sequence[Tensor]] = {}  # stock MLPs and experts, with any delayed scales
        self.delayed_scales: DelayedScales | None = None
        self.cast_weights: dict[nn.Module, list[Tensor]] = {}  # of those whose weights the optimizer keeps in FP8
        self.fused_train_loss = False
        self.fused_val_loss = False

        self.whole_graph_failed = False
        self.in_stock_pass = False  # within one, each position's loss is known to have the gradient 1
        self.logits_buffer: Tensor | None = None

    def summary(self) -> str:
        attention = "c" if self.c_kernels else "blocked"
        if "attention" in self.changed:
            attention = "plain"
        if self.uses_flash:
            attention = "flash"
        chosen = (
            f"precision={'fp8' if self.fp8 else str(self.dtype).removeprefix('torch.')} attention={attention} "
            f"loss={'triton' if self.triton_loss else 'plain'} compile={self.backend or 'off'}"
        )
        if self.assembler:
            chosen += f"; assembled by ptxas {self.assembler}"
        options = [option for option in OPTION_NAMES if option not in ("triton_loss", "flash_attention", "fp8")]
        using = [f"using {OPTION_NAMES[option]}" for option in options if getattr(self, option)]
        if self.fp8 and self.fp8_head.clip:
            using.append(f"the FP8 head is clipped at {self.fp8_head.limit} in training")
        return "; ".join([chosen, *using, *self.notes])

    @property
    def compiles_pointer(self) -> bool:
        return self.triton_pointer

    @property
    def uses_flash(self) -> bool:
        return self.flash_attention or self.flash_attention_3

    @property
    def whole_graph(self) -> bool:
        """Is the model one compiled graph? Blocked attention's shapes follow the window, so with that it cannot be."""
        return bool(self.backend) and self.uses_flash and not self.whole_graph_failed

    # Following a fork

    def adapt_to(self, model: GPT) -> None:
        """Drop each faster way whose definition a fork has changed, and note why."""
        refuse_bypassed_edits()
        reasons = changed_ways(model)
        if model.config.softcap > LARGEST_FUSED_SOFTCAP:
            reasons |= dict.fromkeys(("training", "validation"), f"it takes a softcap up to {LARGEST_FUSED_SOFTCAP}")
        self.changed = set(reasons)

        for way in ("attention", "copy_mass", "experts", "linear", "linear_qkv", "linear_router", "lookup"):
            if way in reasons:
                self.notes.append(f"not using a faster {way} ({reasons[way]})")
        if self.c_kernels and "adam" in reasons:
            self.notes.append(f"not using Adam in C ({reasons['adam']})")
        if "attention" in reasons:  # the script's own runs: its flash branch too, if that has been edited as well
            self.flash_attention = self.uses_flash and flash_branch_has_changed()
            self.flash_attention_3 = False
        self.triton_experts &= "experts" not in reasons
        self.fp8_experts &= self.triton_experts
        self.triton_pointer &= "copy_mass" not in reasons
        if self.triton_qkv and "qkv" in reasons:
            self.drop("triton_qkv", reasons["qkv"])
        if self.triton_mlp or self.fp8_layers:
            self._choose_mlps(model)

        if any(block.attention.changes_softmax for block in model.blocks if block.attention) and not self.flex:
            self.whole_graph_failed = True  # it would call FlexAttention, which has not passed its trial

        self.fused_train_loss = "training" not in reasons
        self.fused_val_loss = "validation" not in reasons
        for kind in ("training", "validation"):
            if kind in reasons:
                self.notes.append(f"not using the fused {kind} loss ({reasons[kind]})")

    def drop(self, option: str, reason: str) -> None:
        setattr(self, option, False)
        self.notes.append(f"not using {OPTION_NAMES[option]} ({reason})")
        if option == "flash_attention_3":
            torch.nn.attention.restore_flash_attention_impl()

    def _choose_mlps(self, model: GPT) -> None:
        register_operators()
        mlps = {name: module for name, module in model.named_modules() if isinstance(module, MLP)}
        stock = {}
        if "mlp" not in self.changed:
            stock = {name: mlp for name, mlp in mlps.items() if is_stock_mlp(mlp) and len(mlp.up) % 16 == 0}
        experts = {name: x for name, x in model.named_modules() if isinstance(x, Experts) and self.fp8_experts}
        fast: dict[str, nn.Module] = {**stock, **experts}
        self.fast_mlps = dict.fromkeys(fast.values(), ())
        if fast and self.fp8_layers:
            self.delayed_scales = DelayedScales(list(fast), self.device)
            self.fast_mlps = {mlp: self.delayed_scales.leaves[2 * i : 2 * i + 2] for i, mlp in enumerate(fast.values())}
        self.triton_mlp &= bool(stock)
        if len(stock) < len(mlps):
            self.notes.append(
                f"not using the {'FP8' if self.fp8_layers else 'Triton'} MLP in {len(mlps) - len(stock)} of "
                f"{len(mlps)} layers (it needs the stock MLP.forward, and a width that is a multiple of 16)"
            )

    def end_step(self, world: World) -> None:
        if self.delayed_scales:
            self.delayed_scales.end_step(world)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function is adam_step and self.c_kernels and "adam" not in self.changed:
            return adam_step_in_c
        return super().compiled(function)

    # The operations of Kernels. Validation is off the clock and in bfloat16, so most are faster only with gradients on.

    def features(self, model: GPT, batch: Batch, plan: Plan, tables: Tables) -> Features:
        if self.whole_graph and model.ngram and tables.hashed is not None:
            mark_lengths_dynamic(grad_sums(tables.hashed))  # `lookup` makes those an input of the graph
        return super().features(model, batch, plan, tables)

    def lookup(self, table: Tensor, rows: Rows) -> Tensor:
        """Gradients are summed for each distinct row first, so a frequent token loses none to rounding."""
        if "lookup" in self.changed:
            return super().lookup(table, rows)
        if hasattr(table, "float16_sums"):  # fine enough to take each position's gradient by itself
            return take_rows(table, rows.distinct[rows.inverse.flatten()]).unflatten(0, rows.inverse.shape)
        distinct = take_rows(table, rows.distinct)
        if torch.compiler.is_compiling():  # each kernel that needs them then reads the table, and no copy is stored
            return distinct.float()[rows.inverse].to(table.dtype)
        return F.embedding(rows.inverse, distinct)

    def _suits_fp8(self, name: str, weight: Tensor) -> bool:
        sizes_suit = weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0
        return sizes_suit and torch.is_grad_enabled() and name not in self.changed

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.fp8 and self._suits_fp8("linear", weight):
            return fp8_linear_op(x, weight)
        return super().linear(x, weight)

    def linear_qkv(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.fp8_layers and self._suits_fp8("linear_qkv", weight):
            return fp8_qkv_op(x, weight, self.triton_transpose)
        return super().linear_qkv(x, weight)

    def linear_router(self, x: Tensor, weight: Tensor) -> Tensor:
        fuses = x.is_cuda and torch.compiler.is_compiling() and weight.shape[0] <= MOST_FUSED_EXPERTS
        if fuses and "linear_router" not in self.changed:
            return router_linear_op(x, weight)
        return super().linear_router(x, weight)

    def attention(self, cu_seqlens: Tensor, length: int, max_seqlen: int, window: int) -> Attend:
        if "attention" in self.changed:
            return super().attention(cu_seqlens, length, max_seqlen, window)
        if self.uses_flash:
            return tuned_flash_attention(cu_seqlens, max_seqlen, window, version=3 if self.flash_attention_3 else 2)
        if self.c_kernels:
            return attention_in_c(cu_seqlens, window)
        return blocked_attention(cu_seqlens, length, max_seqlen, window)

    def qkv(self, attention: Attention, x: Tensor, inputs: AttentionInputs, first: Tensor) -> Sequence[Tensor]:
        weight_rows = len(attention.q) + len(attention.k) + len(attention.v)
        sizes_suit = weight_rows % 16 == 0 and x.shape[1] % 16 == 0
        if not (self.triton_qkv and sizes_suit and torch.is_grad_enabled() and "linear_qkv" not in self.changed):
            return super().qkv(attention, x, inputs, first)
        weight = attention.qkv_scale * torch.cat((attention.q, attention.k, attention.v))
        sizes = [attention.heads, attention.qk_dim, attention.v_dim]
        shift = first if attention.layer.key_shift else None
        v_apart = attention.layer.paired and not attention.layer.value_embed and len(attention.v) % 16 == 0
        options = sizes, self.triton_transpose, v_apart
        return fp8_qkv_with_rope_op(x, weight, inputs.cos_sin, inputs.scale, shift, *options)

    @property
    def _training(self) -> bool:
        """Uncompiled, the loop's early passes have gradients off."""
        return torch.is_grad_enabled() or self.in_stock_pass

    def _cast(self, mlp: nn.Module) -> list[Tensor]:
        return self.cast_weights.get(mlp, []) if self.in_stock_pass else []

    def experts(self, experts: Experts, x: Tensor, choice: Tensor) -> Tensor:
        if self.triton_experts:
            delayed_scales = self.fast_mlps.get(experts, ()) if self._training else ()
            scales = delayed_scales or [torch.ones((), device=x.device) for _ in range(2)]
            fp8 = len(delayed_scales) > 0  # torch 2.11 cannot trace bool() of a list
            return grouped_experts_op(x, choice, experts.up, experts.down, *scales, self._cast(experts), fp8)
        return super().experts(experts, x, choice)

    def copy_mass(self, q: Tensor, k: Tensor, sink_scores: Tensor, reach: CopyInputs) -> Tensor:
        if self.c_kernels and "copy_mass" not in self.changed:
            return copy_mass_in_c(q, k, sink_scores, reach)
        if not self.triton_pointer:
            return super().copy_mass(q, k, sink_scores, reach)
        width = max(16, 1 << (q.shape[1] - 1).bit_length())
        return tiled_pointer_op(widened(q, width), widened(k, width), sink_scores, q.shape[1] ** -0.5, *reach)

    def mlp(self, mlp: MLP, x: Tensor) -> Tensor:
        if mlp in self.fast_mlps and self._training:
            return self.stock_mlp(rms(x), mlp.up, mlp.down, self.fast_mlps[mlp], self._cast(mlp))
        return self.fused(Kernels.mlp, self, mlp, x)

    def stock_mlp(
        self, x: Tensor, up: Tensor, down: Tensor, delayed_scales: Sequence[Tensor], cast: Sequence[Tensor] = ()
    ) -> Tensor:
        """relu(x @ up.T)^2 @ down."""
        if self.fp8_layers:
            return fp8_mlp_op(x, up, down, *delayed_scales, list(cast), self.triton_mlp, self.triton_transpose)
        if self.triton_mlp:
            return fused_mlp_op(x, up, down, self.fp8)
        return F.relu(self.linear(x, up)).square() @ down

    def train_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        if not self.fused_train_loss:
            return _HeadLoss.apply(model, targets, states, targets.copy_mass, *_loss_parameters(model))
        # With a sampled softmax only the candidates' rows have a gradient. One of the head's size would cost more.
        head = model.head if targets.candidates is None else take_rows(model.head, targets.candidates)
        return _HeadLoss.apply(model, targets, states, targets.copy_mass, head)

    @torch.no_grad()
    def val_losses(self, model: GPT, states: Tensor, targets: Targets) -> Tensor:
        if self.fused_val_loss and targets.pair_mask is None:
            return self.score(states, model.head, targets, model.config.softcap)
        plain = functools.partial(self.run, Kernels.val_losses) if targets.pair_mask is None else Kernels.val_losses
        parts = self.chunks(targets, len(model.head), fused=False)
        return torch.cat([plain(self, model, states[part], its_targets) for part, its_targets in parts])

    # The LM head and its loss, a chunk of positions at a time

    def _chunk_rows(self, vocab: int, fused: bool) -> int:
        """Positions whose logits exist at one time."""
        if self.device.type != "cpu":
            return gpu_chunk_rows(vocab) if self.triton_loss and fused else 2048
        if self.c_kernels and fused:
            return 128 * max(1, 4096 // vocab)  # the logits stay in the cache, and the head is not read too often
        if self.backend and fused:
            return 512 * max(1, 4096 // vocab)
        return 32 * max(1, 50_304 // vocab)  # each operation makes a temporary, which should stay in the cache

    def chunks(self, targets: Targets, vocab: int, fused: bool = True) -> Iterator[tuple[slice, Targets]]:
        """Some positions, and their targets."""
        rows = self._chunk_rows(vocab, fused)
        for start in range(0, len(targets.ids), rows):
            yield slice(start, start + rows), targets_at(targets, slice(start, start + rows))

    def _raw_logits(self, x: Tensor, head: Tensor) -> Tensor:
        """A CPU keeps one buffer for them: mapping it costs more than using it."""
        if not x.is_cpu:
            return x @ head.T
        size = len(x) * len(head)
        if self.logits_buffer is None or len(self.logits_buffer) < size:
            self.logits_buffer = x.new_empty(size)
        return torch.mm(x, head.T, out=self.logits_buffer[:size].view(len(x), -1).detach())

    def score(self, x: Tensor, head: Tensor, targets: Targets, cap: float) -> Tensor:
        """The fused loss at each position, with no gradient."""
        parts = self.chunks(targets, len(head))
        return torch.cat([validation_loss(self._raw_logits(x[part], head), its, self, cap) for part, its in parts])

    @torch.no_grad()
    def learn(self, x: Tensor, head: Tensor, targets: Targets, cap: float) -> list[Any]:
        """The fused loss at each position, then the gradients of its sum: those of x, targets.copy_mass and the head.

        With a sampled softmax, `head` is the candidates' rows.
        """
        x, head = x.detach(), head.detach()
        targets = targets._replace(
            candidates=None, copy_mass=None if targets.copy_mass is None else targets.copy_mass.detach()
        )
        weights: Any = self.compiled(head_to_fp8)(head, self.fp8_head, self.triton_transpose) if self.fp8 else head
        learn_chunk = self._learn_in_fp8 if self.fp8 else self._learn
        head_grad = None  # of the chunks so far
        results = []
        for part, its_targets in self.chunks(targets, len(head)):
            *result, head_grad = learn_chunk(weights, head_grad, x[part], its_targets, cap)
            results.append(result)
        return [*map(_joined, zip(*results, strict=True)), head_grad]

    def _learn(self, head: Tensor, head_grad: Tensor | None, x: Tensor, targets: Targets, cap: float) -> Sequence[Any]:
        if head_grad is None:
            head_grad = torch.zeros_like(head)
        grad = logits = self._raw_logits(x, head)
        if self.triton_loss and targets.stands_for is None:
            losses, grad, copy_grad = triton_loss(logits, targets, self.dtype, 1.0, cap)
            x_grad = grad @ head
        else:
            losses, factor, copy_grad = plain_loss(logits, targets, self, cap)
            x_grad = (grad @ head * factor).to(x.dtype)
            x = (x * factor).to(x.dtype)
        if targets.head_grad_mask is None:
            head_grad.addmm_(grad.T, x)
        else:
            drawn, rest = split_head_grad(grad, x, targets)
            head_grad.addmm_(grad[drawn].T, x[drawn], alpha=4).add_(rest)
        return losses, x_grad, copy_grad, head_grad

    def _learn_in_fp8(
        self, fp8_head: Sequence[Tensor], head_grad: Tensor | None, x: Tensor, targets: Targets, cap: float
    ) -> Sequence[Any]:
        head, head_transposed, head_scale = fp8_head
        grad_scale, tiled = self.fp8_head.grad_scale, self.triton_transpose
        fp8_x = self.run(to_fp8, x, FP8_STATE_SCALE)  # of rms 1, so this scale holds them up to a width of 10,000
        in_triton = self.triton_loss and targets.stands_for is None
        dtype = E4M3 if in_triton and self.fp8_logits else torch.bfloat16
        logits = fp8_matmul(fp8_x, head, FP8_STATE_SCALE, head_scale, fast=True, dtype=dtype)
        if in_triton:
            losses, grad, copy_grad = triton_loss(logits, targets, E5M2, grad_scale, cap)
        else:
            losses, factor, copy_grad = plain_loss(logits, targets, self, cap)
            grad = self.run(to_fp8, logits, grad_scale / factor, E5M2)
        del logits  # the transposed gradient takes its memory

        if targets.head_grad_mask is None:
            operands = [
                transposed_copy(t, True) if tiled else self.run(transposed_copy, t, False) for t in (grad, fp8_x)
            ]
            its_grad = fp8_matmul(operands[0], operands[1], grad_scale, FP8_STATE_SCALE)
        else:
            its_grad = self.compiled(split_head_grad_in_fp8)(grad, fp8_x, targets, grad_scale, tiled)
        head_grad = its_grad if head_grad is None else head_grad.add_(its_grad)
        return losses, fp8_matmul(grad, head_transposed, grad_scale, head_scale), copy_grad, head_grad


def _joined(chunks: Sequence[Any]) -> Any:
    return chunks[0] if len(chunks) == 1 or chunks[0] is None else torch.cat(list(chunks))


def _loss_parameters(model: GPT) -> list[Tensor]:
    """Those that the script's training loss reads itself: the LM head, and any that a fork has added."""
    head = model.head
    targets = Targets(head.new_zeros(16, 4, dtype=torch.long), head.new_ones(16, 4, dtype=torch.float32), None)
    with torch.enable_grad():
        used = autograd_leaves(Kernels.train_losses(model.kernels, model, head.new_ones(16, head.shape[1]), targets))
    return [parameter for parameter in model.parameters() if parameter in used]


@torch.enable_grad()
def _learn_by_autograd(model: Any, states: Tensor, targets: Targets, upstream: Tensor | None = None) -> list[Any]:
    """As FastKernels.learn, but from the script's own loss, with each position's weighted by `upstream`."""
    kernels, parameters = model.kernels, _loss_parameters(model)
    results = []
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for part, its_targets in kernels.chunks(targets, len(model.head), fused=False):
        x = states[part].detach().requires_grad_()
        copies = [] if its_targets.copy_mass is None else [its_targets.copy_mass.detach().requires_grad_()]
        its_targets = its_targets._replace(copy_mass=copies[0] if copies else None)
        loss = kernels.run(Kernels.train_losses, kernels, model, x, its_targets)
        total = loss.sum() if upstream is None else (loss * upstream[part]).sum()
        x_grad, *grads = torch.autograd.grad(total, [x, *parameters, *copies], materialize_grads=True)
        torch._foreach_add_(totals, grads[: len(totals)])
        results.append((loss.detach(), x_grad, grads[-1] if copies else None))
    return [*map(_joined, zip(*results, strict=True)), *totals]


class _HeadLoss(torch.autograd.Function):
    """Finds the gradients already in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, model: Any, targets: Targets, states: Tensor, copy: Any, *parameters: Tensor) -> Tensor:
        if model.kernels.fused_train_loss:  # then the one parameter is the LM head, or its candidates' rows
            losses, *grads = model.kernels.learn(states, *parameters, targets, model.config.softcap)
        else:
            losses, *grads = _learn_by_autograd(model, states, targets)
        ctx.model = model
        ctx.targets = targets
        ctx.save_for_backward(states, *grads)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, *grads = ctx.saved_tensors
        if ctx.model.kernels.in_stock_pass:
            return None, None, *grads
        if upstream.stride(0) == 0:  # the losses were summed, so all share one factor
            factor = upstream[0].to(states.dtype)
            return None, None, *(None if grad is None else grad * factor for grad in grads)
        _, *grads = _learn_by_autograd(ctx.model, states, ctx.targets, upstream)
        if ctx.model.kernels.fused_train_loss and ctx.targets.candidates is not None:
            grads[2] = grads[2][ctx.targets.candidates]
        return None, None, *grads


# Each optional way, by its field of FastKernels, with its name in the log.
OPTION_NAMES = {
    "triton_loss": "the Triton loss",
    "flash_attention": "torch's flash attention",
    "flash_attention_3": "FlashAttention-3",
    "fp8": "FP8",
    "fp8_layers": "FP8 in the layers",
    "fp8_logits": "FP8 logits",
    "triton_transpose": "the Triton transpose",
    "triton_mlp": "the Triton MLP",
    "triton_qkv": "the Triton QK-norm and RoPE",
    "triton_experts": "the Triton experts",
    "fp8_experts": "FP8 in the experts",
    "triton_pointer": "the Triton pointer",
    "triton_rows": "the Triton update of rows",
    "flex": "FlexAttention",
    "c_kernels": "the C kernels",
    "cuda_graphs": "CUDA graphs",
}
