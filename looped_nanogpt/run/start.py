"""A whole run with the package: from its flags, through every check, to the script's training loop."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib.metadata
import importlib.util
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from looped_nanogpt.common import file_identity, on_each, replace_file
from looped_nanogpt.run.best import keeps_best
from looped_nanogpt.run.checkpoints import (
    BEST_NAME,
    find_model,
    is_own_model,
    list_checkpoints,
    read_checkpoint,
    require_room_for_checkpoints,
    saved_config,
    set_aside_later,
    verified_crc,
    which_model,
)
from looped_nanogpt.run.data import CheckedData, check_data, require_own_ids, still_is
from looped_nanogpt.run.hooks import RunHooks
from looped_nanogpt.run.log import RunLog, log_notes, new_origin, sample_command
from looped_nanogpt.run.memory import advising_on_memory, fitted_to_world, free_to_fit, require_room
from looped_nanogpt.run.resume import check_weights, require_same_data, restore, resume_point
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.size import describe_size, outline
from looped_nanogpt.run.stored import flat_cells
from looped_nanogpt.run.trainer import FastTrainer
from looped_nanogpt.source import full_source, package_source
from looped_nanogpt.speed.choice import agree_on_kernels, select_kernels
from train_gpt import (
    PARTIAL_NAME,
    Config,
    Position,
    Prefixes,
    Progress,
    UsageError,
    World,
    config_data,
    describe_run,
    find_shards,
    flag,
    join_world,
    load_tokenizer,
    naming_errors_of,
    new_run_id,
    own_source,
    prefix_table,
    require,
    require_enough_micro_batches,
    run_folder,
    train,
    training_parser,
)


def _require_agreement(world: World, facts: dict[str, Any], advice: str) -> None:
    """Every rank must have the facts that rank 0 has."""
    first = world.on_first(lambda: facts)

    def compare() -> None:
        for name in first | facts:
            ours, theirs = facts.get(name), first.get(name)
            require(ours == theirs, f"{name} differs from rank 0's ({ours} against {theirs}); {advice}")

    on_each(world, compare)


def _require_same_start(world: World, config: Config, checkpoint: Path | None) -> None:
    weights = checkpoint or (Path(config.init_from) if config.init_from else None)
    found = weights and f"{weights.name}, checksum {verified_crc(weights, file_identity(weights)):x}"
    _require_agreement(world, {"the checkpoint": found}, "every node must be able to read the one that is resumed")
    may_differ = "data", "tokenizer", "init_from", "out", "run_id", "device", "fuse"
    settings = {flag(name): value for name, value in flat_cells(config_data(config)).items() if name not in may_differ}
    code = {"the CRC-32 of the source": zlib.crc32(full_source().encode()), "torch's version": str(torch.__version__)}
    _require_agreement(world, code | settings, "start every node alike")


def _lock_run(config: Config, locks: contextlib.ExitStack) -> None:
    """Make the run's folder, and keep a second copy of the run out of it. The lock ends with the process."""
    folder = run_folder(config)
    with naming_errors_of(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = locks.enter_context((folder / ".lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a file system may have no locks at all
        require(not isinstance(error, BlockingIOError), f"another copy of this run is still running in {folder}")


def _is_left_alone(log: RunLog, resume: str | None, checkpoint: Path | None) -> bool:
    """Rank 0's checks of the run's output. True if the run has already finished."""
    for name in ("tensorboard", "wandb"):
        installed = not getattr(log.config, name) or getattr(importlib.util.find_spec(name), "origin", None)
        require(installed, f"--{name} needs that package; run: pip install {name}")
    if run_folder(log.config).exists():
        with contextlib.ExitStack() as briefly:
            _lock_run(log.config, briefly)
    log.check(resume is not None, checkpoint)
    if resume == "auto" and log.finished():
        log.show(f"{log.path} is of a run that has finished; there is nothing to do")
        return True
    return False


def _logged_warm_up(trainer: FastTrainer, log: RunLog) -> float:
    patience = "; a first compilation takes a few minutes" if trainer.config.compile else ""
    log.line(f"warming up, off the clock{patience}")
    started = time.perf_counter()
    first_loss = trainer.warm_up()
    log_notes(trainer, log)
    log.line(f"warm-up took {time.perf_counter() - started:.1f} s")
    return first_loss


def _checked_start(config: Config, checkpoint: Path | None) -> tuple[CheckedData, Progress, Position, Prefixes]:
    """The data, where the run begins, and the prefix targets."""
    if checkpoint:  # first, or else other data would get advice that a resumed run cannot follow
        find_shards(config, "train")
        saved = read_checkpoint(checkpoint)["shards"]
        changed = [name for name in sorted(saved) if not still_is(config, Path(config.data, name), saved[name])]
        require_same_data(changed, config, checkpoint)
    else:
        require_own_ids(config)
    data = check_data(config)
    if config.gpt2_vocab and (config.recipe.pair_mask or (config.recipe.token_classes and config.bigram)):
        load_tokenizer(config.tokenizer)  # so that its absence shows now
    progress, position = resume_point(checkpoint, data.shards, config) if checkpoint else (Progress(), Position())
    return data, progress, position, prefix_table(config)


def _resolve_or_tell_all(given: dict[str, Any], resume: str | None) -> tuple[Config, Path | None, str | None]:
    """As `resolve`, but an error reaches every node."""
    try:
        config, checkpoint, tokenizer = resolve(given, resume)
        require_enough_micro_batches(config)
    except (UsageError, OSError) as error:
        # Other nodes may see other files, and would wait for this one. So it joins them, to tell them.
        with join_world(Config(device=given.get("device", "auto"), micro_batches=2**20)) as world:
            on_each(world, functools.partial(require, False, str(error)))
        raise
    return config, checkpoint, tokenizer


def _build_trainer(config: Config, world: World, prefixes: Prefixes, checkpoint: Path | None) -> FastTrainer:
    """A fine-tuning run gets its weights here. A resumed run's are only checked: they are loaded after warm-up."""
    torch.manual_seed(config.seed)  # the stock model draws nothing as it trains, but a fork's dropout would
    kernels = on_each(world, lambda: select_kernels(config, world.device))
    agree_on_kernels(kernels, world)
    on_each(world, lambda: require_room(config, world, kernels, bool(checkpoint or config.init_from)))
    trainer = FastTrainer(config, world, kernels, prefixes)
    if checkpoint:
        check_weights(trainer.model, checkpoint)
        same = is_own_model(read_checkpoint(checkpoint), saved_config(checkpoint))
        require(same, f"the model that wrote {checkpoint} is not this file's; resume it with the source in its log")
    elif config.init_from:
        check_weights(trainer.model, Path(config.init_from), may_add_loop=True)
        restore(trainer, Path(config.init_from), only_weights=True)
    return trainer


def _open_output(
    trainer: FastTrainer,
    log: RunLog,
    header: list[str],
    resume: str | None,
    checkpoint: Path | None,
    step: int,
    best: bool,
) -> None:
    """On rank 0, once it has the lock: begin the run's log, or continue it at this step."""
    config = trainer.config
    log.check(resume is not None, checkpoint)  # again, now that no other run can come between
    if (partial := run_folder(config) / PARTIAL_NAME).is_file():  # of a write that was killed, and perhaps huge
        partial.unlink()
    require_room_for_checkpoints(trainer, step, best)
    log.open(header, checkpoint, step)
    for line in set_aside_later(run_folder(config), step):
        log.line(line)


def _log_warnings(trainer: FastTrainer, log: RunLog, checkpoint: Path | None) -> None:
    config, world = trainer.config, trainer.world
    saved = read_checkpoint(checkpoint) if checkpoint else {}
    if saved and (saved["source"], saved.get("package")) != (own_source(), package_source()):
        kept = run_folder(config) / f"source_from_step_{saved['progress']['step']}.py"
        world.on_first(lambda: replace_file(kept, full_source().encode()))
        log.line(f"warning: the source has changed since the checkpoint was written, and is kept as {kept}")
        log.line("warning: the recipe is the checkpoint's, whatever this source's tables say")
    if config.init_from and not checkpoint:
        start = Path(config.init_from)
        if warning := which_model(read_checkpoint(start), start):
            log.line(warning)
    if config.recipe.pair_mask and not config.gpt2_vocab:
        log.line("pair mask: left off, since the tokenizer is not GPT-2's")
    if world.size > config.micro_batches:
        log.line(f"warning: {world.size - config.micro_batches} ranks get no micro-batch, and only share the weights")
    if config.sampled_softmax and not config.weighted_negatives and config.micro_batches != Config.micro_batches:
        log.line("warning: each micro-batch has its own sampled softmax, so the loss differs from that with 8 of them")


def _say_which_model(trainer: FastTrainer, log: RunLog) -> None:
    config = trainer.config
    folder = run_folder(config)
    if not list_checkpoints(folder):  # it has branched from another run's last one
        return
    model = find_model(folder)
    if model.name == BEST_NAME:
        log.show(f"{which_model(read_checkpoint(model), model)}; the tools take it for {folder}")
    if config.gpt2_vocab or trainer.tokenizer:
        log.show(f"Sample from it: {sample_command(config, model)}")


def full_run(argv: Sequence[str]) -> int:
    """A whole run, from its flags to its exit status."""
    given = vars(training_parser().parse_args(argv))
    resume = given.pop("resume", None)
    dry_run = given.pop("dry_run", False)
    full_source()  # read now: the file may be edited while the run goes on
    config, checkpoint, tokenizer = _resolve_or_tell_all(given, resume)

    with join_world(config) as world, contextlib.ExitStack() as exits:
        on_each(world, lambda: None)  # hears of any such error
        _require_same_start(world, config, checkpoint)
        config, fit_lines = fitted_to_world(config, world, [] if checkpoint else free_to_fit(config, given))
        run_id = world.on_first(lambda: config.run_id or new_run_id())
        config = replace(config, run_id=run_id)
        log = RunLog(config, world)
        if world.on_first(lambda: _is_left_alone(log, resume, checkpoint)):
            return 0
        data, progress, position, prefixes = on_each(world, lambda: _checked_start(config, checkpoint))
        _require_agreement(world, {f"the shard {name}": x for name, x in data.shards.items()}, "give all the same data")
        if dry_run:
            print(*fit_lines, *describe_size(outline(config)), *data.lines, sep="\n")
            return 0

        exits.enter_context(advising_on_memory(config, world, resumed=bool(checkpoint)))
        trainer = _build_trainer(config, world, prefixes, checkpoint)
        trainer.tokenizer = tokenizer
        trainer.loader.shards = data.shards

        trainer.origin = read_checkpoint(checkpoint).get("origin", {}) if checkpoint else new_origin(config)
        origin = [f"{title}: {text}" for title, text in trainer.origin.items()]
        header = describe_run(trainer, argv) + origin + fit_lines + describe_size(trainer.model) + data.lines
        world.on_first(lambda: _lock_run(config, exits))
        best = keeps_best(config, data.epochs)
        world.on_first(lambda: _open_output(trainer, log, header, resume, checkpoint, progress.step, best))
        _log_warnings(trainer, log, checkpoint)

        first_loss = _logged_warm_up(trainer, log)
        if checkpoint:
            restore(trainer, checkpoint)
        else:
            progress.train_loss = first_loss

        status = train(trainer, log, progress, position, RunHooks(trainer, log, progress, best))
        if not status and config.checkpoint_at_end and log.active:
            _say_which_model(trainer, log)
        return status
