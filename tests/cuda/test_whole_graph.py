"""A GPU compiles the whole model as one graph, which adds to the tables' gradients in place. Here a CPU does so."""

import pytest
import torch
from support import CPU, toy_config, trainer_of

import train_gpt as tg
from looped_nanogpt.speed.fast import FastKernels


class Traceable(FastKernels):
    def attention(self, cu_seqlens, length, max_seqlen, window):
        """Dense attention. Like FlashAttention, it can be traced for any length and window."""
        at = torch.arange(length)
        document, back = (at[:, None] >= cu_seqlens).sum(1), at[:, None] - at
        hidden = (document[:, None] != document) | (back < 0) | (back > window)

        def attend(q, k, v):
            scores = q.transpose(0, 1) @ k.permute(1, 2, 0)
            return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.transpose(0, 1)).transpose(0, 1)

        return attend


def first_gradients(data, backend):
    config = toy_config(preset=["record92"], candidates=(48, 64, 96), data=str(data), depth=3, fuse=1)
    trainer = trainer_of(config, Traceable(CPU, backend=backend, flash_attention=True, cuda_graphs=True))  # as on a GPU
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # many weights start at zero, and would let no gradient through
        for parameter in trainer.model.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)

    ((plan, work, _),) = trainer.loader.training([tg.plan_step(config, 0)], tg.Position())
    assert plan.tied and work.batches[0].targets[0].candidates is not None
    trainer.step(work, plan)  # on an even step Adam's gradients wait
    return {name: p.grad for name, p in trainer.model.named_parameters() if p.grad is not None and p.grad.any()}


@pytest.mark.slow
def test_the_tied_head_gets_its_gradient_as_embedding_and_as_sampled_head(data):
    expected = first_gradients(data, None)
    assert "head" in expected
    torch._dynamo.reset()
    compiled = first_gradients(data, "aot_eager")
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(tg._traced_features.__code__)
    torch.testing.assert_close(compiled, expected, rtol=1e-3, atol=1e-4)
