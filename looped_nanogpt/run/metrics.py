"""metrics.jsonl, TensorBoard and W&B."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import math
import os
import re
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from looped_nanogpt.common import replace_file, to_host
from looped_nanogpt.run.log import RunLog
from looped_nanogpt.run.trainer import FastTrainer
from train_gpt import (
    GRAD_SCALE,
    UPDATE_RULES,
    Bank,
    Optimizer,
    Plan,
    Progress,
    UsageError,
    config_data,
    cycle_steps,
    matching_groups,
    naming_errors_of,
    one_line,
    peak_memory_mib,
    require,
    run_folder,
    scaled_lr_mul,
)


class Norms:
    """A Watcher: sums, by group, this rank's part of the squared norms of one step's gradients and updates."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.world = optimizer.world
        groups = optimizer.config.recipe.groups
        self.by_bank = {
            bank: [matching_groups(name, groups)[0] for name in bank.parameters] for bank in optimizer.banks
        }
        self.groups = [name for name in groups if any(name in names for names in self.by_bank.values())]
        # For each of a bank's units, the place of its group among those.
        self.slots = {
            bank: bank.column([self.groups.index(name) for name in names]).flatten().long()
            for bank, names in self.by_bank.items()
        }
        self.squares = torch.zeros(2, len(self.groups), device=self.world.device)
        self.updated: set[str] = set()

    def __call__(self, bank: Bank, grad: Tensor, change: Tensor) -> None:
        self.updated.update(self.by_bank[bank])
        if bank.sharded or self.world.rank == 0:
            for total, x in zip(self.squares, (grad, change), strict=True):
                by_unit = torch.linalg.vector_norm(x.flatten(1), dim=1, dtype=torch.float32).square()
                total.index_add_(0, self.slots[bank].expand(len(x)), by_unit)

    def take(self) -> dict[str, Tensor]:
        """Those of the groups that have been updated, since this was last asked."""
        squares, self.squares = self.squares, torch.zeros_like(self.squares)
        updated, self.updated = self.updated, set()
        return {
            f"{kind}_norm/{name}": squares[i, j]
            for i, kind in enumerate(("grad", "update"))
            for j, name in enumerate(self.groups)
            if name in updated
        }


class Metrics:
    """Writes metrics.jsonl and feeds TensorBoard and W&B. Like Monitor's, a step's figures are read one step late."""

    def __init__(self, trainer: FastTrainer, log: RunLog, progress: Progress) -> None:
        self.trainer = trainer
        self.log = log
        self.config = config = trainer.config
        self.world = trainer.world
        self.norms = Norms(trainer.optimizer)
        self.first_step = progress.step
        self.path = run_folder(config) / "metrics.jsonl"
        self.sinks: list[Callable[[dict[str, Any]], Any]] = []
        self.exits = contextlib.ExitStack()
        self.waiting: tuple[dict[str, Any], list[str], Callable[[], list[float]]] | None = None
        self.tokens = 0  # since the last row
        self.last_seconds = progress.seconds

    def __enter__(self) -> None:
        if self.config.run_id:  # a script may train without one
            self.world.on_first(self.open)

    def __exit__(self, *error: Any) -> None:
        with self.exits:
            self.write()

    def open(self) -> None:
        """Rows from beyond the checkpoint that the run goes on from are dropped, since they will come again."""
        folder = self.path.parent
        last_kept = self.first_step - (self.first_step in (0, self.config.steps))  # those two are validated again

        def comes_again(row: bytes) -> bool:
            step = re.match(rb'\W*step": ?(\d{1,15})\b', row)
            return bool(step and int(step[1]) > last_kept)

        # Any other row stays, even a damaged one. Only a last one that a kill has cut short goes.
        rows = self.path.read_bytes().splitlines() if self.path.is_file() and self.first_step else []
        require(not rows or rows[0][:2] not in (b"\xff\xfe", b"\xfe\xff"), f"{self.path} is UTF-16; save it as UTF-8")
        if rows and not rows[-1].rstrip().endswith(b"}"):
            rows.pop()
        if self.path.is_file():
            replace_file(self.path, b"".join(row + b"\n" for row in rows if not comes_again(row)))
        with naming_errors_of(self.path):
            folder.mkdir(parents=True, exist_ok=True)
            file = self.exits.enter_context(self.path.open("ab", buffering=0))

        def to_file(row: dict[str, Any]) -> None:
            with naming_errors_of(self.path):
                file.write(
                    json.dumps({name: x if math.isfinite(x) else None for name, x in row.items()}).encode() + b"\n"
                )

        self.sinks.append(to_file)
        if self.config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(folder / "tensorboard", purge_step=last_kept + 1)

            def to_tensorboard(row: dict[str, Any]) -> None:
                for name in row.keys() - {"step"}:
                    writer.add_scalar(name, row[name], row["step"])

            self._add_viewer("TensorBoard", to_tensorboard, writer.close)
        if self.config.wandb:
            wandb = importlib.import_module("wandb")
            id_file = folder / "wandb_id"
            if not (self.first_step and id_file.exists()):
                id_file.write_text(uuid.uuid4().hex[:16])
            try:
                wandb_run = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "looped-nanogpt"), name=self.config.run_id, dir=folder,
                    id=id_file.read_text(), resume="allow", config=config_data(self.config),
                    settings={"console": "off"},
                )  # fmt: skip
            except wandb.Error as error:
                raise UsageError(f"--wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from error
            wandb_run.define_metric("*", step_metric="step")  # W&B's own step could not go back on a resume

            @self.exits.callback
            def end_its_process() -> None:
                with contextlib.suppress(Exception):  # if that has died, this would else be a traceback at exit
                    wandb.teardown()

            self._add_viewer("W&B", wandb_run.log, wandb_run.finish)

    def _add_viewer(self, name: str, send: Callable[[dict[str, Any]], Any], close: Callable[[], Any]) -> None:
        """A viewer that fails is dropped: that is no reason to lose the run, and metrics.jsonl has its figures."""
        failed = False

        def guarded(action: Callable[..., Any], *args: Any) -> None:
            nonlocal failed
            try:
                if not failed:
                    action(*args)
            except Exception as problem:  # whatever its process, its disk or its network does
                failed = True
                self.log.line(f"warning: {name} has failed, and the run goes on without it ({one_line(problem)})")

        self.sinks.append(functools.partial(guarded, send))
        self.exits.callback(guarded, close)

    def due(self, step: int) -> bool:
        """Does this step get a row? The first is step 1."""
        config = self.config
        return step == config.steps or any(n and step % n == 0 for n in (config.metrics_every, config.val_every))

    def post(self, plan: Plan, loss: Tensor, seconds: float) -> None:
        """After each step, with what Trainer.step has returned. If the step was due, `norms` has watched it."""
        config = self.config
        self.write()
        self.tokens += sum(plan.micro_tokens)
        if not self.due(plan.step + 1):
            return

        rate = self.tokens / (seconds - self.last_seconds)
        row = {"step": plan.step + 1, "train_time": seconds, "tokens_per_second": rate}
        row |= {"memory_mib": peak_memory_mib(self.world.device)[0], "momentum": plan.momentum}
        for name in self.norms.groups:
            group = config.recipe.groups[name]
            base = config.muon_lr if UPDATE_RULES[group.optimizer].takes == "matrices" else config.adam_lr
            row[f"lr/{name}"] = base * plan.lr * scaled_lr_mul(config, group)
        self.tokens, self.last_seconds = 0, seconds

        squared_norms = self.norms.take()
        summed = self.world.all_reduce(torch.stack([loss, *squared_norms.values()]))
        grad_norms, update_norms = summed[1:].sqrt().view(2, -1)
        whole_norm = self.whole_grad_norm(plan, dict(zip(squared_norms, summed[1:], strict=True)))
        gates = self.gates()
        values = torch.cat((summed[:1], whole_norm[None], GRAD_SCALE * grad_norms, update_norms, *gates.values()))
        self.waiting = row, ["train_loss", "grad_norm", *squared_norms, *gates], to_host(values)

    def whole_grad_norm(self, plan: Plan, squared_norms: dict[str, Tensor]) -> Tensor:
        """What --grad-clip limits, before it does: the norm of the mean loss's gradient, over the updated groups."""
        if (unclipped := self.trainer.optimizer.unclipped) is not None:
            return unclipped.sqrt()
        total = torch.zeros((), device=self.world.device)
        for name, group in self.config.recipe.groups.items():
            if f"grad_norm/{name}" in squared_norms:
                total += squared_norms[f"grad_norm/{name}"] / (sum(plan.micro_tokens) * cycle_steps(group, plan)) ** 2
        return total.sqrt()

    @torch.no_grad()
    def gates(self) -> dict[str, Tensor]:
        model = self.trainer.model
        gates: dict[str, Tensor] = {}
        if model.loop:
            opening = model.loop.gate.tanh().abs()
            gates |= {"gate/loop_mean": opening.mean(), "gate/loop_max": opening.max()}
        if model.smear:
            gates["gate/smear"] = model.smear.scale
        for i, block in enumerate(model.blocks):
            if block.skip is not None:
                gates[f"gate/skip_{i}"] = block.skip.scale.sigmoid()
        return {name: value.float().reshape(1) for name, value in gates.items()}

    def write(self, **more: float) -> None:
        """Write the row that waits, if there is one."""
        if self.waiting:
            (row, names, arrive), self.waiting = self.waiting, None
            row |= dict(zip(names, arrive(), strict=True)) | more
            for sink in self.sinks:
                sink(row)

    def validated(self, progress: Progress, figures: dict[str, float]) -> None:
        if not self.waiting:  # no step has come before it
            gates = self.gates()
            row = {"step": progress.step, "train_time": progress.seconds, "train_loss": progress.train_loss}
            self.waiting = row, list(gates), lambda: [value.item() for value in gates.values()]
        self.write(**figures, train_time=progress.seconds)
