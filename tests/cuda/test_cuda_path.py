"""The CUDA path without a GPU: on the meta device, as one rank of a fake group of eight."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from forks import DOCUMENTED, OTHERS, SOFTMAX_CHANGES, load_fork
from support import ROOT, STOCK, take_steps, write_shard
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore

import train_gpt as tg
from looped_nanogpt.speed.graphs import _why_not_compiled
from tools.node import benchmark

META = torch.device("meta")


@pytest.fixture(autouse=True)
def fake_group():
    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    torch._dynamo.reset()
    counters.clear()
    yield
    dist.destroy_process_group()


def meta_trainer(module, folder, backend="aot_eager", **settings):
    tokens = (50256 ** np.random.RandomState(0).rand(700_000)).astype(int) - 1
    tokens[::700] = 50256
    write_shard(folder / "train.bin", tokens)
    config = module.make_config({"preset": ["full"], "data": str(folder), "repeat_data": True} | settings)
    fast = dict.fromkeys(module.OPTION_NAMES, True) | {"flash_attention_3": False, "c_kernels": False}
    fast |= dict.fromkeys(("fp8_layers", "triton_qkv"), config.fp8_layers)
    kernels = module.FastKernels(META, torch.bfloat16, backend, fp8_head=config.recipe.fp8_head, **fast)
    with META:
        return module.FastTrainer(config, module.World(META, 3, 8, True), kernels, np.arange(config.padded_vocab) - 1)


def model_graphs(module):
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(module._traced_features.__code__))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"preset": ["full", "record88"], "loop_passes": 2, "depth": 6}, {"ngram_rows": 8_000_000}],
    ids=["record88", "the default"],
)
def test_one_graph_of_the_whole_model_serves_every_stage(settings, tmp_path):
    trainer = meta_trainer(STOCK, tmp_path, **settings)
    # Other lengths, windows and scales; the untying; the last step.
    starts = tg.stage_starts(trainer.config)
    losses = take_steps(trainer, [0, 1, *starts[1:], starts[-1] + 1, trainer.config.steps - 1])
    assert all(loss.shape == () for loss in losses)
    assert model_graphs(tg) == 1 and not counters["graph_break"]
    assert trainer.model.kernels.notes == []


@pytest.mark.slow
def test_the_documented_edits_trace_and_drop_only_what_they_change(tmp_path):
    edits = [edit for name, edit in DOCUMENTED.items() if name not in SOFTMAX_CHANGES]  # `meta` has no FlexAttention
    fork = load_fork(tmp_path, *edits, OTHERS["auxiliary loss"])
    trainer = meta_trainer(
        fork, tmp_path, preset=["full", "record88"], depth=5, loop_passes=2, loop_layers="1", step_tokens=16_384
    )
    assert any(block.conv is not None for block in trainer.model.blocks)
    take_steps(trainer, [0, 1, 1374], fork)
    assert model_graphs(fork) == 1 and not counters["graph_break"]
    dropped = [note.partition(" (")[0] for note in trainer.model.kernels.notes]
    assert dropped == ["not using the Triton MLP in 5 of 5 layers", "not using the fused training loss"]


def test_the_docs_give_the_traffic(tmp_path):
    trainer = meta_trainer(STOCK, tmp_path, backend=None, preset=["full", "record88"])
    for ranks in (8, 64):
        assert f"| {benchmark.traffic(trainer, ranks) / 1e6:.0f} MB |" in (ROOT / "docs" / "performance.md").read_text()


def test_a_failed_compilation_is_told_with_the_graph_break_before_it():
    @torch.compile(backend="eager")
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    assert _why_not_compiled(IndexError("out of range")) == "IndexError: out of range"
    broken(torch.zeros(1))
    assert "graph_break()" in _why_not_compiled(IndexError("out of range"))
