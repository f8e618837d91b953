"""A checkpoint's model, run by the trainer's own forward pass in one process."""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import train_gpt as tg

from .cli import note
from .forks import _load_script, _model_difference
from .inputs import _model_inputs
from .settling import _Settling
from .text import _check_tokenizer_flag, _OwnTokenizer, _Tokenizer

_MOST_PASSES = 64  # with --loop-until


def _model_parser(description: str | None) -> tg.Parser:
    """The arguments that say which model is meant."""
    parser = tg.Parser(description=description, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="a step_*.pt file, or its folder for the newest")
    parser.add_argument("--script", type=Path, metavar="FORK.py", help="the fork of train_gpt.py that trained it")
    parser.add_argument("--tokenizer", metavar="DIR", help="a copy of GPT-2's, where the hub cannot be reached")
    return parser


def checkpoint_parser(description: str | None) -> tg.Parser:
    parser = _model_parser(description)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], help="unset: the run's")
    parser.add_argument("--loop-until", type=float, metavar="TOL", help="stop looping once a pass moves the state less")
    return parser


def _trainer_for(path: Path, script: Path | None) -> Any:
    """The module whose model runs this checkpoint. With a `script`, the user has the last word."""
    trainer = _load_script(script) if script else tg
    saved_source = tg.read_checkpoint(path)["source"]
    if saved_source == trainer.own_source():  # the usual case, and parsing both takes a while
        return trainer
    difference = _model_difference(saved_source, trainer.own_source())
    if difference:
        problem = f"the model that wrote {path} differs from that of {script or 'train_gpt.py'} (in {difference})"
        tg.require(
            script, f"{problem}; pass --script FORK.py, which `compare.py LOG --extract DIR` can recover from its log"
        )
        note(f"warning: {problem}")
    return trainer


@torch.no_grad()
def _load_model(trainer: Any, config: tg.Config, device: torch.device, path: Path) -> tg.GPT:
    # Split over as many ranks as it has rows, the n-gram table starts with one: it is replaced below.
    model = trainer.GPT(config, trainer.select_kernels(config, device), config.ngram_rows)
    trainer.check_weights(model, path)
    weights = tg.read_checkpoint(path)["weights"]
    groups = trainer.optimizer_groups(config)
    rules = getattr(trainer, "UPDATE_RULES", {})  # older forks lack them
    for name, parameter in list(model.named_parameters()):
        if name == "ngram.table":  # it may be larger than the memory, so it stays mapped from the file
            model.ngram.table = nn.Parameter(weights[name])
            continue
        # A bfloat16 matrix is made from its float32 master in the way that its optimizer does it.
        rule = rules.get(trainer.group_of(name, groups).optimizer)
        store = getattr(rule, "store", Tensor.copy_)
        store(parameter, weights[name])
    return model.eval()


class Trained:
    def __init__(self, args: argparse.Namespace) -> None:
        path = tg.find_checkpoint(args.checkpoint)
        checkpoint = tg.read_checkpoint(path)
        self._trainer = trainer = _trainer_for(path, getattr(args, "script", None))

        self._shards: dict[str, list[int]] = checkpoint["shards"]
        self._own_tokenizer: str | None = checkpoint.get("tokenizer")  # the text of a tokenizer.json
        if args.tokenizer:
            _check_tokenizer_flag(args.tokenizer, self._own_tokenizer)

        saved = trainer.Config(**trainer.saved_settings(path))
        precision = args.precision or saved.precision.replace("fp8", "bf16")  # FP8 is for training alone
        tokenizer = args.tokenizer or (saved.tokenizer if saved.tokenizer and Path(saved.tokenizer).exists() else None)
        self.config: tg.Config = replace(saved, precision=precision, tokenizer=tokenizer, compile=False, fuse=2**20)
        if hasattr(saved, "loop_min_passes"):  # as in validation
            self.config = replace(self.config, loop_min_passes=None)

        world = trainer.World(torch.device("cuda" if tg.wants_gpu(args.device) else "cpu"))
        self.model = _load_model(trainer, self.config, world.device, path)
        validation_plan = getattr(trainer, "_validation_plan", trainer.plan_step)  # older forks lack it
        self.plan: tg.Plan = validation_plan(self.config, checkpoint["progress"]["step"])
        self.loader: tg.Loader = trainer.Loader(self.config, world)

        self.passes_used: list[Tensor] = []  # with --loop-until: by each position that has been scored or sampled
        self.loop_until: float | None = getattr(args, "loop_until", None)
        if self.loop_until is not None:
            tg.require(self.loop_until > 0, f"--loop-until {self.loop_until}: must be above 0")
            tg.require(hasattr(self.model, "run_loop"), "--loop-until needs a --script that has GPT.run_loop")
            self.plan = self.plan._replace(loop_passes=_MOST_PASSES)

    @functools.cached_property
    def _head(self) -> Any:
        return self._trainer._Head(self.model) if hasattr(self._trainer, "_Head") else None  # older forks lack it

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

    def _has_tokenizer(self) -> bool:
        return bool(self._own_tokenizer) or self.config.gpt2_vocab

    def tokenizer(self) -> _Tokenizer:
        if self._own_tokenizer:
            return _OwnTokenizer(self._own_tokenizer)
        size = self.config.vocab_size
        tg.require(self.config.gpt2_vocab, f"text needs GPT-2's vocabulary, and this model has {size} tokens")
        return tg.load_tokenizer(self.config.tokenizer)

    def _real_vocab(self) -> int:
        """The ids from here on are padding."""
        if self._own_tokenizer:
            return min(self.config.vocab_size, max(self.tokenizer().n_vocab, self.config.start_token + 1))
        return tg.GPT2_VOCAB if self.config.gpt2_vocab else self.config.vocab_size

    def inputs(self, runs: Sequence[Sequence[int] | np.ndarray]) -> tuple[tg.Batch, tg.Plan, Tensor | None]:
        """The model's arguments for runs of tokens that do not see each other. A run's last token is only a target."""
        return _model_inputs(self._trainer, self.loader, self.model, self.plan, runs)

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
