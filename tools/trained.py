"""A checkpoint's model, run by the trainer's own forward pass in one process."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
from torch import Tensor

import train_gpt as tg


def checkpoint_parser(description: str | None) -> tg.Parser:
    parser = tg.Parser(description=description, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="a step_*.pt file, or its folder for the newest")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], help="unset: the run's")
    parser.add_argument("--tokenizer", metavar="DIR", help="folder with GPT-2's merges.txt and vocab.json")
    return parser


class Trained:
    def __init__(self, args: argparse.Namespace) -> None:
        path = tg.find_checkpoint(args.checkpoint)
        checkpoint = tg.read_checkpoint(path)
        saved = tg.Config(**tg.saved_settings(path))
        precision: Any = args.precision or saved.precision.replace("fp8", "bf16")  # FP8 is for training alone
        known = saved.tokenizer if saved.tokenizer and Path(saved.tokenizer).is_dir() else None
        self.config = replace(saved, precision=precision, tokenizer=args.tokenizer or known, compile=False, fuse=2**20)
        world = tg.World(torch.device("cuda" if tg.wants_gpu(args.device) else "cpu"))
        self.model = tg.GPT(self.config, tg.select_kernels(self.config, world.device))
        tg.check_weights(self.model, path)
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(checkpoint["weights"][name])
        self.plan = tg.plan_step(self.config, checkpoint["progress"]["step"])
        self.loader = tg.Loader(self.config, world)

    def tokenizer(self) -> tiktoken.Encoding:
        size = self.config.vocab_size
        tg.require(self.config.gpt2_vocab, f"text needs GPT-2's vocabulary, and this model has {size} tokens")
        return tg.load_tokenizer(self.config.tokenizer)

    def inputs(self, runs: Sequence[Sequence[int] | np.ndarray]) -> tuple[tg.Batch, tg.Plan, Tensor | None]:
        """The model's arguments for runs of tokens that do not see each other. A run's last token is only a target."""
        (batch,), route = self.loader.work([tg.unpacked(self.config, np.asarray(run)) for run in runs], self.plan)
        fetched = (
            self.model.ngram.table[route.served.distinct[route.served.inverse]] if self.model.ngram and route else None
        )
        return batch, self.plan, fetched

    @torch.no_grad()
    def losses(self, runs: Sequence[Sequence[int] | np.ndarray], skip: int = 0) -> Tensor:
        """The loss at each position of each run, after its first `skip`."""
        batch, plan, fetched = self.inputs(runs)
        (ids, weights, _), scored = batch.targets[0], batch.position >= skip
        targets = tg.Targets(ids[scored], weights[scored], None)
        return self.model.kernels.score(self.model(batch, plan, fetched)[scored], self.model.head, targets)

    @torch.no_grad()
    def next_logits(self, tokens: Sequence[int]) -> Tensor:
        return tg.CAP * tg.squash(self.model.head @ self.model(*self.inputs([[*tokens, 0]]))[-1]).cpu()
