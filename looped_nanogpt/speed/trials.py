"""Each faster way must first agree with the plain one, on this device and a small input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from looped_nanogpt.common import relative_error
from looped_nanogpt.kernels.registry import register_operators
from looped_nanogpt.kernels.rows import row_adam_in_place
from looped_nanogpt.speed.fast import OPTION_NAMES, FastKernels
from looped_nanogpt.speed.forks import edited_definition
from train_gpt import (
    Attention,
    AttentionInputs,
    Config,
    CopyInputs,
    Kernels,
    Layer,
    Parameters,
    StepScalars,
    Targets,
    adam_step,
    one_line,
    require,
    rms,
    rotary_cos_sin,
    row_adam_step,
    seeded,
    sum_rows,
)


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def _exercise_attention(kernels: Kernels, head_dim: int = 8, size: float = 1) -> Sequence[Tensor]:
    """Each `_exercise_` function runs one kernel on a small input, and returns its outputs and gradients."""
    if getattr(kernels, "flash_attention_3", False):
        torch.nn.attention.activate_flash_attention_impl("FA3")
    q, k, v, grad = _random(kernels, 4, 200, 2, head_dim)
    cu_seqlens = torch.tensor([0, 1, 70, 200, 200], dtype=torch.int32, device=kernels.device)  # the last is padding
    y = kernels.attention(cu_seqlens, 200, 130, 5)(
        0.1 * size * q.requires_grad_(), k.requires_grad_(), v.requires_grad_()
    )
    return y, *torch.autograd.grad(y, (q, k, v), grad)


def _capped_attention(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    y, log_z = kernels.flex_attention(cu_seqlens, len(q), 230, 140)(q, k, v, lambda score, *_: 4 * (score / 4).tanh())
    return y * log_z[..., None].sigmoid()


def _exercise_flex(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    q, k, v, grad = _random(kernels, 4, 300, 2, head_dim)
    cu_seqlens = torch.tensor([0, 1, 70, 300, 300], dtype=torch.int32, device=kernels.device)
    attend = replace(kernels, backend="inductor").compiled(_capped_attention) if kernels.flex else _capped_attention
    y = attend(kernels, 0.3 * q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), cu_seqlens)
    return y, *torch.autograd.grad(y, (q, k, v), grad)


def _exercise_head(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    x = _random(kernels, 64, 64)
    head = 0.2 * _random(kernels, 4224, 64)
    targets = Targets(torch.randint(4223, (64, 4)).to(kernels.device), torch.rand(64, 4).to(kernels.device), None)
    drawn = torch.arange(64, device=kernels.device) % 4 == 1
    pointing = targets._replace(gate=-1, copy_mass=torch.rand(64, 2).to(kernels.device) / 2, head_grad_mask=drawn)
    return [y for its in (targets, pointing) for y in kernels.learn(x, head, its, cap=23.0) if y is not None]


def _exercise_fp8(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    x, weight = _random(kernels, 2, 64, 64)
    return kernels.linear(x, weight), *_exercise_head(kernels, head_dim)


def _exercise_mlp(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    up, down = (0.1 * _random(kernels, 400, 272) for _ in range(2))
    x, grad = _random(kernels, 2, 208, 272)
    scales = [torch.full((), scale, device=kernels.device) for scale in (0.5, 2**-6)] if kernels.fp8_layers else []
    inputs = [tensor.requires_grad_() for tensor in (x, up, down, *scales)]
    y = kernels.stock_mlp(rms(x), up, down, scales)
    return y, *torch.autograd.grad(y, inputs, grad)


def _exercise_layers(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    x, weight, grad = _random(kernels, 3, 64, 64)
    y = kernels.linear_qkv(x.requires_grad_(), weight.requires_grad_())
    return y, *torch.autograd.grad(y, (x, weight), 0.1 * grad), *_exercise_mlp(kernels, head_dim)[:4]


def _exercise_qkv(kernels: Kernels, head_dim: int, config: Config | None = None, size: float = 1) -> Sequence[Tensor]:
    """With a run's `config`, each of its kinds of layer."""
    layers = [Layer(key_shift=True), Layer(narrow_qk=True, paired=True), Layer(narrow_qk=True, narrow_v=True)]
    if config:
        layers = [layer for layer in dict.fromkeys(config.recipe.layers) if layer.attention]
    config = replace(config or Config(heads=2), head_dim=head_dim, vocab_size=2)
    position = torch.arange(80, device=kernels.device) % 48
    frequencies = torch.rand(head_dim // 4).to(kernels.device, torch.promote_types(kernels.dtype, torch.float32))
    cos_sin = rotary_cos_sin(position, frequencies, paired=True)
    view = AttentionInputs(cos_sin, 0.3 * cos_sin.new_ones(()), attend=lambda q, k, v: v)
    results = []
    for layer in layers:
        attention = Attention(config, layer).to(kernels.device, kernels.dtype)
        x = (size * _random(kernels, 80, config.dim)).requires_grad_()
        q, k, v = kernels.qkv(attention, x, view, (position == 0)[:, None])
        y = torch.cat((q[..., : attention.qk_dim], k[..., : attention.qk_dim], v), -1)
        inputs = [x, *attention.parameters()]
        grads = torch.autograd.grad(y, inputs, 0.02 * _random(kernels, *y.shape), allow_unused=True)
        results += [y, *(grad for grad in grads if grad is not None and (grad.ndim or kernels.dtype == torch.float64))]
    return results


def _exercise_experts(kernels: Kernels, head_dim: int = 8, size: float = 1) -> Sequence[Tensor]:
    experts: Any = nn.Module()
    experts.up, experts.down = (0.1 * _random(kernels, 3, 144, 160) for _ in range(2))
    x, grad = size * _random(kernels, 2, 208, 160)
    choice = 2 * (torch.rand(208) < 0.8).to(kernels.device)  # one expert has two tiles, and one has no token
    if isinstance(kernels, FastKernels) and kernels.fp8_experts:
        kernels.fast_mlps = {experts: [torch.full((), scale, device=kernels.device) for scale in (0.25, 2**-6)]}
    inputs = [tensor.requires_grad_() for tensor in (x, experts.up, experts.down)]
    y = kernels.experts(experts, x, choice)
    return y, *torch.autograd.grad(y, inputs, grad)


def _exercise_pointer(kernels: Kernels, head_dim: int = 8, size: float = 1) -> Sequence[Tensor]:
    q, k = size**0.5 * _random(kernels, 2, 300, head_dim)
    sink_scores, *grad = _random(kernels, 3, 300).to(torch.promote_types(kernels.dtype, torch.float32))
    tokens, index = torch.randint(5, (301,)), torch.arange(300)
    earliest = torch.maximum(index // 100 * 100 - 100, torch.where(index < 270, 0, 270))
    reach = CopyInputs(*(x.to(kernels.device, torch.int32) for x in (tokens[:-1], tokens[1:], earliest)))
    inputs = [tensor.requires_grad_() for tensor in (q, k, sink_scores)]
    masses = kernels.copy_mass(q, k, sink_scores, reach)
    return masses, *torch.autograd.grad(masses, inputs, torch.stack(grad, 1))


def _exercise_adam(kernels: FastKernels, config: Config) -> Sequence[Tensor]:
    weight, grad = _random(kernels, 2, 24, 40)
    state = {"mean": torch.randn(24, 40), "variance": torch.rand(24, 40)}
    parameters = Parameters(weight, weight, grad, state, *torch.rand(6, 24, 1).add(0.1).clamp(max=1))
    before = weight.clone()
    kernels.compiled(adam_step)(parameters, config, StepScalars(*torch.ones(len(StepScalars._fields))))
    return weight - before, *state.values()


def _exercise_rows(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    """Three ranks' gradients for 12 of a table's 20 rows, which have missed up to 3 updates. A row is 6 heads wide."""
    table, arrived = _random(kernels, 2, 20, 6 * head_dim)
    rows = torch.randperm(20)[:12].to(kernels.device)
    sources = torch.randint(-20, 20, (12, 3), dtype=torch.int32).clamp(min=-1).to(kernels.device)
    state = {"variance": torch.rand(20, 1) / 16, "age": 2.0 * torch.randint(4, (20, 1))}
    state = {key: tensor.to(kernels.device) for key, tensor in state.items()}
    rates = (0.5 + 0.4 * torch.rand(6, 1, 1)).to(kernels.device)
    numbers = dict.fromkeys(StepScalars._fields, 0.0) | dict(lr=0.7, slowdown=2.0, age=8.0)
    now = StepScalars(*torch.tensor(list(numbers.values()), device=kernels.device))
    config = Config(adam_lr=1, adam_weight_decay=1)

    before = table.clone()
    if kernels.triton_rows:
        row_adam_in_place(Parameters(table, table, arrived, state, *rates), config, now, rows, arrived, sources)
        return table - before, *state.values()
    weight = table[rows].float()
    its_state = {key: tensor[rows] for key, tensor in state.items()}
    row_adam_step(Parameters(weight, weight, sum_rows(arrived, sources), its_state, *rates), config, now)
    table[rows] = weight.to(table.dtype)
    return table - before, *(state[key].index_copy(0, rows, its_state[key]) for key in state)


def _exercise_c_kernels(kernels: FastKernels, head_dim: int) -> Sequence[Tensor]:
    """A fork's own pointer or Adam is no measure of theirs, and takes their place anyway."""
    kernels.changed = {way for way in ("copy_mass", "adam") if edited_definition(way)}
    results = [
        *_exercise_attention(kernels, head_dim),
        *_exercise_pointer(kernels, head_dim),
        *_exercise_head(kernels, head_dim),
    ]
    return [*results, *_exercise_adam(kernels, Config(adam_lr=1))]


def _outputs(exercise: Callable[..., Sequence[Tensor]], *args: Any) -> Sequence[Tensor]:
    with seeded(0), torch.inference_mode(False), torch.enable_grad():  # a trial runs the backward pass too
        return exercise(*args)


class Trial(NamedTuple):
    exercise: Callable[[Any, int], Sequence[Tensor]]
    tolerance: float  # of the relative error, against the same without it
    tolerance_with_fp8_layers: float | None = None


# By field of FastKernels, in the order in which they are tried.
TRIALS = {
    "triton_loss": Trial(_exercise_head, 0.02),
    "flash_attention": Trial(_exercise_attention, 0.03),
    "flash_attention_3": Trial(_exercise_attention, 0.03),
    "flex": Trial(_exercise_flex, 0.03),
    "fp8": Trial(_exercise_fp8, 0.15),
    "fp8_layers": Trial(_exercise_layers, 0.15),
    "fp8_logits": Trial(_exercise_head, 0.15),
    "triton_transpose": Trial(_exercise_head, 0.01),
    "triton_mlp": Trial(_exercise_mlp, 0.03, tolerance_with_fp8_layers=0.05),
    "triton_qkv": Trial(_exercise_qkv, 0.05),
    "triton_experts": Trial(_exercise_experts, 0.03),
    "fp8_experts": Trial(_exercise_experts, 0.15),
    "triton_pointer": Trial(_exercise_pointer, 0.03),
    "triton_rows": Trial(_exercise_rows, 0.01),
    "c_kernels": Trial(_exercise_c_kernels, 0.03),
}


def adopt(kernels: FastKernels, option: str, head_dim: int = 128) -> bool:
    """Switch an option on, if the kernels then launch, and agree with the current ones on a small input."""
    register_operators()
    name = OPTION_NAMES[option]
    exercise, tolerance, tolerance_with_fp8_layers = TRIALS[option]
    if kernels.fp8_layers:
        tolerance = tolerance_with_fp8_layers or tolerance
    current = replace(kernels, backend=None)
    broken = None
    try:
        expected = _outputs(exercise, current, head_dim)
    except Exception as problem:  # whatever a driver or a compiler raises
        broken = f"the plain way fails on this device ({one_line(problem)})"
    try:
        if broken:  # the fast kernel is then the only hope, and the CPU is its judge
            expected = _outputs(exercise, FastKernels(torch.device("cpu")), head_dim)
        switch: dict[str, Any] = {option: True}
        error = relative_error(_outputs(exercise, replace(current, **switch), head_dim), expected)
        failure = None if error <= tolerance else f"it differs from the plain kernel by {error:.2g}"
    except Exception as problem:
        failure = one_line(problem)

    require(not (broken and failure), f"{broken}, and so does {name} ({failure})")
    if failure:
        kernels.drop(option, failure)
        return False
    if broken:
        kernels.notes.append(f"{name} was checked against the CPU, because {broken}")
    setattr(kernels, option, True)
    return True
