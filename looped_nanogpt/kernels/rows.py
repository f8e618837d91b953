"""The n-gram table's update in one kernel: sum the ranks' gradients, apply row_adam_step, and store in place."""

from __future__ import annotations

import contextlib

from torch import Tensor

from looped_nanogpt.kernels.operators import triton_jit
from train_gpt import GRAD_SCALE, Config, Parameters, StepScalars

with contextlib.suppress(ImportError):  # only CUDA builds of torch install Triton, and only they need it
    import triton
    import triton.language as tl


ROW_LAUNCH = {"num_warps": 2}


@triton_jit
def row_adam_kernel(
    old: tl.tensor, new: tl.tensor, variances: tl.tensor, ages: tl.tensor, rows: tl.tensor,
    arrived: tl.tensor, sources: tl.tensor, lr: tl.tensor, decay: tl.tensor, beta2: tl.tensor, bias2: tl.tensor,
    age: tl.tensor, slowdown: tl.tensor, D: tl.constexpr, RANKS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """One row. `old` and `new` are the same table."""
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index).to(tl.int64)
    channels = tl.arange(0, triton.next_power_of_2(D))
    inside = channels < D

    grad = tl.zeros(channels.shape, tl.float32)
    for rank in tl.static_range(RANKS):
        place = tl.load(sources + index * RANKS + rank).to(tl.int64)
        grad += tl.load(arrived + place * D + channels, inside & (place >= 0), 0.0).to(tl.float32)
    grad *= SCALE

    # The second moment first makes up for the updates that it has missed.
    beta, now = tl.load(beta2), tl.load(age)
    missed = (now - tl.load(ages + row)) / tl.load(slowdown) - 1
    variance = tl.load(variances + row) * tl.where(missed == 0, 1.0, tl.exp2(missed * tl.log2(beta)))
    variance += (1 - beta) * (tl.sum(grad * grad) / D - variance)

    weight = tl.load(old + row * D + channels, inside, 0.0).to(tl.float32)
    update = grad * (tl.load(lr) * tl.sqrt(tl.load(bias2)) / (tl.sqrt(variance) + 1e-10))
    weight = weight - update - tl.where(update * weight > 0, tl.load(decay) * weight, 0.0)

    tl.debug_barrier()  # every thread reads the row's state, and one of them then overwrites it
    tl.store(new + row * D + channels, weight.to(new.dtype.element_ty), inside)
    tl.store(variances + row, variance)
    tl.store(ages + row, now)


def row_adam_in_place(
    p: Parameters, config: Config, now: StepScalars, rows: Tensor, arrived: Tensor, sources: Tensor
) -> None:
    """Update some distinct `rows` of a table. `p` has all of it and its state, and the rest is as for sum_rows."""
    if len(rows) == 0 or rows.is_meta:
        return
    lr = config.adam_lr * now.lr * p.lr_mul
    decay = lr * lr * config.adam_weight_decay * p.wd_mul

    # The kernel takes only the table's address. But `./run.sh predict` charges each argument's bytes once, so it is
    # given as many rows as it reads, and as many as it writes.
    touched = p.weight[: len(rows)]
    row_adam_kernel[(len(rows),)](
        touched, touched, p.state["variance"], p.state["age"], rows, arrived, sources,
        lr, decay, p.beta2, p.bias2, now.age, now.slowdown,
        D=p.weight.shape[1], RANKS=sources.shape[1], SCALE=GRAD_SCALE, **ROW_LAUNCH,
    )  # fmt: skip
