"""A GPU compiles the whole model as one graph, which adds to the tables' gradients in place. Here a CPU does so."""

import numpy as np
import torch
from device_checks import masked_attention
from support import CPU, toy_config

import train_gpt as tg


def first_gradients(data, backend):
    config = toy_config(preset=["record92"], candidates=(48, 64, 96), data=str(data), depth=3, fuse=1)
    kernels = tg.Kernels(CPU, torch.float32, None, masked_attention, cuda_graphs=True)  # for the GPU path
    trainer = tg.Trainer(config, tg.World(CPU), kernels, np.arange(config.padded_vocab) // 2 - 1)
    kernels.backend = backend  # only now, or the MLPs would be compiled on their own
    trainer._fast_forward_backward.compile_whole = bool(backend)
    trainer._fast_forward_backward.tying_only_embeds = True
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # many weights start at zero, and would let no gradient through
        for parameter in trainer.model.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)

    ((plan, work, _),) = trainer.loader.training([tg.plan_step(config, 0)], tg.Position())
    assert plan.tied and work.batches[0].targets[0].candidates is not None
    trainer.step(work, plan)  # on an even step Adam's gradients wait
    return {name: p.grad for name, p in trainer.model.named_parameters() if p.grad is not None and p.grad.any()}


def test_the_tied_head_gets_its_gradient_as_embedding_and_as_sampled_head(data):
    expected = first_gradients(data, None)
    assert "head" in expected
    torch._dynamo.reset()
    compiled = first_gradients(data, "aot_eager")
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(tg._traced_forward.__code__)
    torch.testing.assert_close(compiled, expected, rtol=1e-3, atol=1e-4)
