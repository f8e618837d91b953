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

from .cli import note
from .forks import _load_script, _model_difference
from .settling import _Settling

_MOST_PASSES = 64  # with --loop-until


def checkpoint_parser(description: str | None) -> tg.Parser:
    parser = tg.Parser(description=description, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="a step_*.pt file, or its folder for the newest")
    parser.add_argument("--script", type=Path, metavar="FORK.py", help="the fork of train_gpt.py that trained it")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], help="unset: the run's")
    parser.add_argument("--tokenizer", metavar="DIR", help="folder with GPT-2's merges.txt and vocab.json")
    parser.add_argument("--loop-until", type=float, metavar="TOL", help="stop looping once a pass moves the state less")
    return parser


def _trainer_for(path: Path, script: Path | None) -> Any:
    """The module whose model runs this checkpoint. With a `script`, the user has the last word."""
    trainer = _load_script(script) if script else tg
    difference = _model_difference(tg.read_checkpoint(path)["source"], trainer.own_source())
    if difference:
        problem = f"the model that wrote {path} differs from that of {script or 'train_gpt.py'} (in {difference})"
        tg.require(
            script, f"{problem}; pass --script FORK.py, which `compare.py LOG --extract DIR` can recover from its log"
        )
        note(f"warning: {problem}")
    return trainer


class Trained:
    def __init__(self, args: argparse.Namespace) -> None:
        path = tg.find_checkpoint(args.checkpoint)
        checkpoint = tg.read_checkpoint(path)
        self._trainer = trainer = _trainer_for(path, getattr(args, "script", None))

        saved = trainer.Config(**trainer.saved_settings(path))
        precision = args.precision or saved.precision.replace("fp8", "bf16")  # FP8 is for training alone
        tokenizer = args.tokenizer or (saved.tokenizer if saved.tokenizer and Path(saved.tokenizer).is_dir() else None)
        self.config: tg.Config = replace(saved, precision=precision, tokenizer=tokenizer, compile=False, fuse=2**20)
        if hasattr(saved, "loop_min_passes"):  # as in validation
            self.config = replace(self.config, loop_min_passes=None)

        world = trainer.World(torch.device("cuda" if tg.wants_gpu(args.device) else "cpu"))
        self.model: tg.GPT = trainer.GPT(self.config, trainer.select_kernels(self.config, world.device))
        trainer.check_weights(self.model, path)
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(checkpoint["weights"][name])
        self.model.eval()
        self.plan: tg.Plan = trainer.plan_step(self.config, checkpoint["progress"]["step"])
        self.loader: tg.Loader = trainer.Loader(self.config, world)
        self._head = trainer._Head(self.model) if hasattr(trainer, "_Head") else None  # older forks lack it

        self.passes_used: list[Tensor] = []  # with --loop-until: by each position that has been scored or sampled
        self.loop_until: float | None = getattr(args, "loop_until", None)
        if self.loop_until is not None:
            tg.require(self.loop_until > 0, f"--loop-until {self.loop_until}: must be above 0")
            tg.require(hasattr(self.model, "run_loop"), "--loop-until needs a --script that has GPT.run_loop")
            self.plan = self.plan._replace(loop_passes=_MOST_PASSES)

    def states(self, batch: tg.Batch, plan: tg.Plan, fetched: Tensor | None, wanted: Any) -> Tensor:
        """The final hidden states at the positions that `wanted` indexes."""
        if self.loop_until is None:
            return self.model(batch, plan, fetched)[wanted]
        settling = _Settling(self.model.loop_pass, batch, self.loop_until)
        with tg._attributes(self.model, run_loop=settling):
            states = self.model(batch, plan, fetched)
        self.passes_used.append(settling.passes_used[wanted].cpu())
        return states[wanted]

    def mean_passes_used(self) -> float:
        """Since this was last asked."""
        used, self.passes_used = self.passes_used, []
        return torch.cat(used).float().mean().item() if used else 0.0

    def tokenizer(self) -> tiktoken.Encoding:
        size = self.config.vocab_size
        tg.require(self.config.gpt2_vocab, f"text needs GPT-2's vocabulary, and this model has {size} tokens")
        return tg.load_tokenizer(self.config.tokenizer)

    def inputs(self, runs: Sequence[Sequence[int] | np.ndarray]) -> tuple[tg.Batch, tg.Plan, Tensor | None]:
        """The model's arguments for runs of tokens that do not see each other. A run's last token is only a target."""
        micro_batches = [self._trainer.unpacked(self.config, np.asarray(run)) for run in runs]
        (batch,), route = self.loader.work(micro_batches, self.plan)
        fetched = None
        if self.model.ngram and route:
            fetched = self.model.ngram.table[route.served.distinct[route.served.inverse]]
        return batch, self.plan, fetched

    @torch.no_grad()
    def losses(self, runs: Sequence[Sequence[int] | np.ndarray], skip: int = 0) -> Tensor:
        """The loss at each position of each run, after its first `skip`."""
        batch, plan, fetched = self.inputs(runs)
        scored = batch.position >= skip
        states = self.states(batch, plan, fetched, scored)
        targets = batch.targets[0]
        targets = targets._replace(ids=targets.ids[scored], weights=targets.weights[scored])
        if self._head is None:
            return self.model.kernels.score(states, self.model.head, targets)
        return self._head.val_losses(states, targets)

    @torch.no_grad()
    def next_logits(self, tokens: Sequence[int]) -> Tensor:
        states = self.states(*self.inputs([[*tokens, 0]]), wanted=[-1])
        return self.model.logits(states)[0].cpu()
