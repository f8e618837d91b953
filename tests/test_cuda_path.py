"""The full-size CUDA path without a GPU: on the meta device, as one rank of a fake group of eight."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ROOT, write_shard
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore

import train_gpt as tg
from tools import bench

META = torch.device("meta")


@pytest.fixture
def world():
    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    torch._dynamo.reset()
    counters.clear()
    with torch._dynamo.config.patch(recompile_limit=64):
        yield tg.World(META, 3, 8, connected=True)
    dist.destroy_process_group()


@pytest.mark.parametrize("presets", [["full"], ["full", "fast"]], ids="+".join)
def test_every_stage_traces_whole_and_only_once(presets, world, tmp_path):
    tokens = (50256 ** np.random.RandomState(0).rand(700_000)).astype(int) - 1
    tokens[::700] = 50256
    write_shard(tmp_path / "train.bin", tokens)
    config = tg.make_config({"preset": presets, "data": str(tmp_path), "repeat_data": True})
    kernels = tg.Kernels(META, torch.bfloat16, "aot_eager", tg.flash_attention, fp8=True, triton=True)
    with META:
        trainer = tg.Trainer(config, world, kernels, np.arange(config.padded_vocab) - 1)

    def exercise(steps):
        for plan, work, _ in trainer.loader.training([tg.plan_step(config, step) for step in steps], tg.Position()):
            assert trainer.step(work, plan).shape == ()
            with torch.no_grad():
                run = tg.unpacked(config, tokens[: config.val_micro_tokens + 1])
                assert trainer.loss(trainer.loader.work([run] * 8, plan), plan).shape == ()

    exercise([0, 1])
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 20
    exercise([455, 911, 1100, 1374])  # other lengths, windows and scales; the untie step; the last
    # The only new graphs are the FP8 head's two, for each new size of the softmax.
    assert counters["stats"]["unique_graphs"] - graphs == 2 * (len(tg.softmax_sizes(config)) - 1)
    assert not counters["graph_break"]
    for ranks in (8, 64):
        assert f"| {bench.traffic(trainer, ranks) / 1e6:.0f} MB |" in (ROOT / "docs" / "performance.md").read_text()
