"""A checkpoint's model, run by the trainer's own forward pass in one process."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_model, is_own_model, read_checkpoint, which_model, with_places
from looped_nanogpt.run.resume import check_weights, load_buffers
from looped_nanogpt.speed.choice import select_kernels

from ..common.cli import note
from ..common.scripts import add_script_flag
from ..upgrade import upgraded
from .edits import has_other_attention
from .inputs import Inputs, Runs, model_inputs
from .pointing import logits_at
from .settling import settling_model
from .text import OwnTokenizer, Tokenizer, check_tokenizer_flag

_MOST_PASSES = 64  # with --loop-until


def model_parser(description: str | None) -> tg.Parser:
    """The arguments that say which model is meant."""
    parser = tg.Parser(description=description, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path, help="a step_*.pt file, or a run's folder for its best")
    add_script_flag(parser, "the fork of train_gpt.py that trained it")
    parser.add_argument("--tokenizer", metavar="DIR", help="a copy of GPT-2's, where the hub cannot be reached")
    return parser


def checkpoint_parser(description: str | None) -> tg.Parser:
    parser = model_parser(description)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], help="unset: the run's")
    parser.add_argument("--loop-until", type=float, metavar="TOL", help="stop looping once a pass moves the state less")
    return parser


def _saved_config(checkpoint: dict[str, Any], path: Path, script: Path | None) -> tg.Config:
    """The run's settings, once it is clear that this trainer has the run's model. With a script, the user decides."""
    remedy = "pass --script FORK.py, which `compare.py LOG --extract DIR` can recover from its log"
    try:
        config = tg.config_from_data(with_places(checkpoint["settings"], path), path)
    except tg.UsageError as error:
        raise tg.UsageError(f"{error}: {remedy}") from None
    if not is_own_model(checkpoint, config) or has_other_attention(checkpoint["source"]):
        problem = f"the model that wrote {path} differs from that of {script or Path(tg.__file__).name}"
        tg.require(script, f"{problem}; {remedy}")
        note(f"warning: {problem}")
    return config


@torch.no_grad()
def _load_model(config: tg.Config, device: torch.device, path: Path) -> tg.GPT:
    kernels = select_kernels(config, device)
    # Split over as many ranks as it has rows, the n-gram table starts with one: it is replaced below.
    model = tg.GPT(config, kernels, config.ngram_rows)
    check_weights(model, path)
    weights = read_checkpoint(path)["weights"]
    for name, parameter in list(model.named_parameters()):
        if model.ngram and name == "ngram.table":  # it may be larger than the memory, so it stays mapped from the file
            model.ngram.table = nn.Parameter(weights[name])
            continue
        # A bfloat16 matrix is made from its float32 master in the way that its optimizer does it.
        rule = tg.UPDATE_RULES.get(tg.group_of(name, config.recipe.groups).optimizer)
        store = rule.store if rule else Tensor.copy_  # a fork may have trained the stock model with a rule of its own
        store(parameter, weights[name])
    load_buffers(model, path)
    kernels.adapt_to(model)
    return model.eval()


class Trained:
    def __init__(self, args: argparse.Namespace) -> None:
        path = find_model(args.checkpoint)
        script = getattr(args, "script", None)
        checkpoint = upgraded(read_checkpoint(path))

        if warning := which_model(checkpoint, path):
            note(warning)

        self.shards: dict[str, list[int]] = checkpoint["shards"]
        self.own_tokenizer: str | None = checkpoint.get("tokenizer")  # the text of a tokenizer.json
        if args.tokenizer:
            check_tokenizer_flag(args.tokenizer, self.own_tokenizer)

        saved = _saved_config(checkpoint, path, script)
        precision: Any = args.precision or saved.precision.replace("fp8", "bf16")  # FP8 is for training alone
        tokenizer = args.tokenizer or (saved.tokenizer if saved.tokenizer and Path(saved.tokenizer).exists() else None)
        self.config: tg.Config = replace(saved, precision=precision, tokenizer=tokenizer, compile=False, fuse=2**20)

        world = tg.World(torch.device("cuda" if tg.wants_gpu(args.device) else "cpu"))
        self.model = _load_model(self.config, world.device, path)
        self.plan = tg.validation_plan(self.config, checkpoint["progress"]["step"])
        self.loader = tg.Loader(self.config, world)
        if "token_classes" in checkpoint:
            self.loader.classes = checkpoint["token_classes"].long().numpy()

        self.passes_used: list[Tensor] = []  # with --loop-until: by each position that has been scored or sampled
        self.loop_until: float | None = getattr(args, "loop_until", None)
        if self.loop_until is not None:
            tg.require(self.loop_until > 0, f"--loop-until {self.loop_until}: must be above 0")
            self.plan = self.plan._replace(loop_passes=_MOST_PASSES)

    @torch.no_grad()
    def states(self, batch: tg.Batch, plan: tg.Plan, tables: tg.Tables, wanted: Any) -> Tensor:
        """The final hidden states of all positions. Those that `wanted` indexes count in `passes_used`."""
        if self.loop_until is None:
            return self.model(batch, plan, tables)
        model, settling = settling_model(self.model, batch, self.loop_until)
        states = model(batch, plan, tables)
        self.passes_used.append(settling.passes_used[wanted].cpu())
        return states

    @torch.no_grad()
    def logits(self, batch: tg.Batch, plan: tg.Plan, tables: tg.Tables, positions: list[int]) -> Tensor:
        """Of the token after each of these rising positions, with the copy pointer's part."""
        states = self.states(batch, plan, tables, positions)
        return logits_at(self.model, states, batch, torch.tensor(positions, device=states.device))

    def mean_passes_used(self) -> float:
        """Since this was last asked."""
        used, self.passes_used = self.passes_used, []
        return torch.cat(used).float().mean().item() if used else 0.0

    def has_tokenizer(self) -> bool:
        return bool(self.own_tokenizer) or self.config.gpt2_vocab

    def tokenizer(self) -> Tokenizer:
        if self.own_tokenizer:
            return OwnTokenizer(self.own_tokenizer)
        size = self.config.vocab_size
        tg.require(self.config.gpt2_vocab, f"text needs GPT-2's vocabulary, and this model has {size} tokens")
        return tg.load_tokenizer(self.config.tokenizer)

    def real_vocab(self) -> int:
        """The ids from here on are padding."""
        if self.own_tokenizer:
            return min(self.config.vocab_size, max(self.tokenizer().n_vocab, self.config.start_token + 1))
        return tg.GPT2_VOCAB if self.config.gpt2_vocab else self.config.vocab_size

    def inputs(self, runs: Runs) -> Inputs:
        """The model's arguments for runs of tokens that do not see each other. A run's last token is only a target."""
        return model_inputs(self.loader, self.model, self.plan, runs)

    @torch.no_grad()
    def losses(self, runs: Runs, skip: int = 0, pair_mask: Tensor | None = None) -> Tensor:
        """The loss at each position of each run, after its first `skip`."""
        batch, plan, tables = self.inputs(runs)
        scored = batch.position >= skip
        model, states = self.model, self.states(batch, plan, tables, scored)
        targets = batch.targets[0]._replace(
            copy_mass=model.pointer(states, batch.copy_inputs, model.kernels) if model.pointer else None,
            pair_mask=None if pair_mask is None else pair_mask[batch.tokens.distinct[batch.tokens.inverse]],
        )
        return model.kernels.val_losses(model, states[scored], tg.targets_at(targets, scored))

    def next_logits(self, tokens: Sequence[int]) -> Tensor:
        return self.logits(*self.inputs([[*tokens, 0]]), positions=[len(tokens) - 1])[0].cpu()
