"""The stock trainer that the benchmark compares with: transformers' GPT-2 and AdamW, with nothing tuned."""

import torch

from train_gpt import Config, Kernels, Plan, layer_table


class Baseline:
    """It has our width, depth, vocabulary, precision, tokens per step and tokens per forward pass."""

    def __init__(self, config: Config, kernels: Kernels, longest: int) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel, logging

        logging.set_verbosity_error()
        settings = GPT2Config(
            vocab_size=config.padded_vocab, n_positions=longest, n_embd=config.dim, n_head=config.heads,
            n_layer=len(layer_table(config)), resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False,
        )  # fmt: skip
        self.kernels, self.vocab, self.fuse = kernels, config.vocab_size, config.fuse
        self.model = GPT2LMHeadModel(settings).to(kernels.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)

    def step(self, plan: Plan) -> None:
        device, dtype = self.kernels.device, self.kernels.dtype
        for first in range(0, len(plan.micro_tokens), self.fuse):
            count = sum(plan.micro_tokens[first : first + self.fuse])
            rows = next(n for n in range(-(-count // plan.longest_document), count + 1) if count % n == 0)
            tokens = torch.randint(self.vocab, (rows, count // rows), device=device)
            for part in tokens.split(max(1, 16_384 * rows // count)):  # its T x V logits must fit on the card
                with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    loss = self.model(part, labels=part).loss
                loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
