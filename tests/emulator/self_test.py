"""Tests of the emulator itself, with no trainer:  python emulate.py --ranks 3 self_test.py"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


def fresh_memory_is_nan() -> None:
    torch.zeros(100, device="cuda")  # the next one gets this block again
    assert torch.empty(100, device="cuda").isnan().all()


def a_missing_wait_shows() -> None:
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x += 1
    assert x.sum().item() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert x.sum().item() == 4


def copies_of_pinned_memory_are_late() -> None:
    host = torch.zeros(4).pin_memory()
    x = host.to("cuda", non_blocking=True)
    host += 1
    back = x.to("cpu", non_blocking=True)
    assert back.isnan().all()
    torch.cuda.synchronize()
    assert back.tolist() == [1] * 4


def a_graph_keeps_numbers_and_addresses() -> None:
    x, factor, graph = torch.ones(4, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x *= factor
    factor += 1
    assert x.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert x.tolist() == [4] * 4


def cuda_refuses_what_the_cpu_takes() -> None:
    a, one = torch.ones(16, 16, device="cuda").to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    assert (torch._scaled_mm(a, a.T, one, one, out_dtype=torch.bfloat16) == 16).all()
    try:
        torch._scaled_mm(a, a, one, one, out_dtype=torch.bfloat16)
    except RuntimeError:
        return
    raise AssertionError("a row-major second operand was accepted")


def inductors_kernels_agree_with_the_cpu() -> None:
    def function(table: Tensor, rows: Tensor, gain: Tensor) -> Tensor:
        x = F.layer_norm(F.embedding(rows, table), (48,), gain)
        x = torch.cat((F.gelu(x).roll(1, 0), x.tanh()[:, :7]), 1)
        narrow = x.clamp(-448, 448).to(torch.float8_e4m3fn).float().detach()
        return (x.softmax(0) * narrow).sum() + x.abs().amax()

    torch.manual_seed(0)
    inputs = torch.randn(50, 48), torch.randint(50, (3001,)), torch.randn(48)
    results = []
    for run, device in ((function, "cpu"), (torch.compile(function, fullgraph=True), "cuda")):
        table, rows, gain = (x.to(device, copy=True) for x in inputs)
        loss = run(table.requires_grad_(), rows, gain.requires_grad_())
        results.append([x.cpu() for x in (loss, *torch.autograd.grad(loss, (table, gain)))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@triton.jit
def scan_and_halve(x: tl.tensor, sums: tl.tensor, halvings: tl.tensor) -> None:
    """Each program's row, summed from its end; and how often its first element can be halved before it is below 1."""
    row = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(sums + row, tl.cumsum(tl.load(x + row), 0, reverse=True))
    value = tl.load(x + tl.program_id(0) * 16)
    count = 0
    while value >= 1:
        value /= 2
        count += 1
    tl.store(halvings + tl.program_id(0), count)


def scans_and_while_loops_run() -> None:
    x = torch.arange(48.0).view(3, 16)
    sums, halvings = torch.empty(3, 16, device="cuda"), torch.empty(3, dtype=torch.int32, device="cuda")
    scan_and_halve[(3,)](x.cuda(), sums, halvings)
    assert torch.equal(sums.cpu(), x.flip(1).cumsum(1).flip(1))
    assert halvings.tolist() == [0, 5, 6]


def a_second_process_group_has_its_own_ranks_and_order() -> None:
    rank = int(os.environ["RANK"])
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    ends = dist.new_group([0, 2])
    of_all, of_ends = (torch.full((4,), 10.0**rank, device="cuda") for _ in range(2))
    reduction = dist.reduce(of_all, 1, async_op=True)
    if rank != 1:
        dist.all_reduce(of_ends, group=ends)
    reduction.wait()
    assert (of_all[0].item(), of_ends[0].item()) == [(1, 101), (111, 10), (100, 101)][rank]


TESTS = [
    fresh_memory_is_nan,
    a_missing_wait_shows,
    copies_of_pinned_memory_are_late,
    a_graph_keeps_numbers_and_addresses,
    cuda_refuses_what_the_cpu_takes,
    inductors_kernels_agree_with_the_cpu,
    scans_and_while_loops_run,
]

if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = TESTS if os.environ.get("RANK", "0") == "0" else []
    together = [a_second_process_group_has_its_own_ranks_and_order] if os.environ.get("WORLD_SIZE") == "3" else []
    for test in alone + together:
        test()
        print(f"passed: {test.__name__.replace('_', ' ')}")
