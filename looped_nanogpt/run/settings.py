"""A run's checked settings: from its flags, its tokenizer and any checkpoint."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from looped_nanogpt.run.checkpoints import (
    BEST_NAME,
    is_own_model,
    list_checkpoints,
    newest_good,
    read_checkpoint,
    saved_config,
)
from looped_nanogpt.run.checks import check_config
from looped_nanogpt.run.data import scheduled_tokens, still_is
from looped_nanogpt.run.effects import require_effect
from looped_nanogpt.run.stored import FITTED_SETTINGS, require_same_run
from looped_nanogpt.run.tokenizers import other_than_gpt2, same_tokenizer
from looped_nanogpt.speed.forks import edited_tables
from train_gpt import (
    EDIT_FLAGS,
    LAPTOP,
    LIMITS,
    RECIPES,
    SIZES,
    Config,
    Recipe,
    UsageError,
    config_data,
    edited,
    find_shards,
    flag,
    laid_over,
    named_presets,
    plan_step,
    preset_config,
    reading_tokenizer,
    recipe_data,
    require,
    setting_flags,
    settings_by_title,
    tokenizer_text,
    validation_plan,
    vocabulary_of,
    wants_gpu,
    window_history,
    with_flags,
    with_presets,
    with_what_follows,
)


def _require_the_checkpoints_shards(data: str, checkpoint: Path) -> None:
    """For shards with no record. Another tokenizer's ids would train too, and spoil the model."""
    config = replace(saved_config(checkpoint), data=data)
    first = find_shards(config, "train")[0]
    require(
        any(still_is(config, first, fingerprint) for fingerprint in read_checkpoint(checkpoint)["shards"].values()),
        f"{checkpoint} has a tokenizer of its own, and {data} has no vocabulary.json to say whose ids it holds; "
        "prepare the text with that tokenizer or, if it was, say so with --tokenizer",
    )


def _find_tokenizer(
    data: str, named: str | None, checkpoint: Path | None, new_run: bool
) -> tuple[str | None, dict[str, Any]]:
    """The run's tokenizer.json, or None for GPT-2's, and the settings that follow from it.

    The shards' folder, --tokenizer and a checkpoint may each name one. Those that do must agree.
    """
    texts: dict[str, str | None] = {}  # by who names it
    settings: dict[str, Any] = {}
    if (record_path := Path(data, "vocabulary.json")).exists():
        with reading_tokenizer(str(record_path)):
            record = json.loads(record_path.read_bytes())
            own = record["tokenizer"] != "gpt2"
            settings = {name: int(record[name]) for name in ("vocab_size", "document_start") if own}
        own_path = Path(data, "tokenizer.json")
        with reading_tokenizer(str(own_path)):
            require(own_path.is_file() or not own, "there is no such file")
            texts[f"the shards in {data}"] = tokenizer_text(str(own_path)) if own else None
    if checkpoint:
        text = read_checkpoint(checkpoint).get("tokenizer")
        if text or saved_config(checkpoint).gpt2_vocab:  # otherwise its tokenizer is not known
            texts[str(checkpoint)] = text
        if text and new_run and not (named or record_path.exists()):
            _require_the_checkpoints_shards(data, checkpoint)
    if named:
        with reading_tokenizer(f"the tokenizer {named}"):
            texts[f"--tokenizer {named}"] = tokenizer_text(named)

    for origin, text in texts.items():
        with reading_tokenizer(f"the tokenizer of {origin}"):
            texts[origin] = None if text is None else other_than_gpt2(text)
    for (one, its), (other, others) in itertools.pairwise(texts.items()):
        with reading_tokenizer(f"the tokenizers of {one} and {other}"):
            same = same_tokenizer(its, others) if its and others else its == others
        require(same, f"{one} and {other} have different tokenizers; prepare the data with the same one")
    text = next(iter(texts.values()), None)
    if not text:
        return None, {}
    if not settings and not checkpoint:
        settings["vocab_size"] = max(vocabulary_of(text).values()) + 1
        special = [token["id"] for token in json.loads(text).get("added_tokens", ()) if token.get("special")]
        settings["document_start"] = special[0] if len(special) == 1 else None
    return text, settings | {"own_tokenizer": True, "prefix_loss": False}  # the prefixes are those of GPT-2's tokens


def _in_this_source(stored: Recipe) -> Recipe:
    """The recipe of that name as this file has it, with the same changes by --set."""
    known = RECIPES | {LAPTOP.name: LAPTOP}
    return functools.reduce(edited, stored.edits, known[stored.name]) if stored.name in known else stored


# Of Recipe. With the settings under "model", these are what the weights fix.
_MODEL_CELLS = ("layers", "hashes", "table", "token_classes", "experts", "pointer", "val_pointer_block")


def _over_a_checkpoint(saved: Config, size: str | None, name: str | None) -> Config:
    """A checkpoint's settings, with a size and a recipe on top if either is named."""
    if not (size or name):
        return saved
    if "laptop" in (size, saved.size):
        require(
            size == saved.size and not name, "the laptop size has a recipe of its own, and mixes with no other preset"
        )
    old = _in_this_source(saved.recipe)
    config = replace(saved, recipe=old, size=size or saved.size)
    new_recipe = name is not None and name != old.name
    if name and new_recipe:
        config = replace(config, recipe=RECIPES[name])
        if saved.init_from:  # the model stays
            stored = recipe_data(saved.recipe)
            config = laid_over(config, {"set": [f"{cell}={json.dumps(stored[cell])}" for cell in _MODEL_CELLS]})

    # What such a preset decides starts afresh. Otherwise the checkpoint has it already, and perhaps flags on top.
    if size or new_recipe:
        for_size = config.recipe.by_size.get(config.size, {})
        presets: list[dict[str, Any]] = [for_size]
        if size:
            sizes = [settings for other, settings in SIZES.items() if (other == "laptop") == (size == "laptop")]
            presets += [*sizes, *config.recipe.by_size.values()]
        if new_recipe:
            presets += [*(recipe.settings for recipe in RECIPES.values()), *old.by_size.values()]
        decided = {"steps"}.union(*presets) - set(EDIT_FLAGS)
        fresh = preset_config(config.size, config.recipe.name if config.recipe.name in RECIPES else None)
        config = laid_over(config, for_size | {setting: getattr(fresh, setting) for setting in decided})

    if saved.init_from:  # the weights have fixed the model, whatever a preset says
        config = replace(config, **{item.name: getattr(saved, item.name) for item in settings_by_title()["model"]})
    return config


def steps_for(config: Config, tokens: float) -> int:
    """--train-tokens: the most steps whose tokens are within that budget."""
    choices = range(max(4, (config.extension_steps or 0) + 3), int(LIMITS["steps"]) + 1)
    check_config(replace(config, steps=int(LIMITS["steps"])))

    def tokens_of(steps: int) -> int:
        return scheduled_tokens(replace(config, steps=steps))

    least, most = tokens_of(choices[0]), tokens_of(choices[-1])
    require(
        least <= tokens <= most,
        f"--train-tokens {tokens:g}: must be from {least} to {most}, or else change --step-tokens",
    )
    return choices[bisect.bisect(choices, tokens, key=tokens_of) - 1]


def make_config(given: dict[str, Any], saved: Config | None = None, new_run: bool = False) -> Config:
    """The settings of a run, from its flags and a checkpoint's, which it resumes or, as a `new_run`, fine-tunes."""
    flags = setting_flags(given)
    base = _over_a_checkpoint(saved, *named_presets(given)) if saved else None
    fine_tuned = bool(saved and saved.init_from)  # such a run keeps the loop that its weights were trained with
    without_flags = with_presets(given, base, keep_loop=fine_tuned)
    if saved and fine_tuned and saved.loop_passes > 1 and saved.loop_start == 0:  # that loop has begun
        without_flags = replace(without_flags, loop_start=0.0)

    if not saved and without_flags.size == "laptop" and named_presets(given)[0] is None:
        for table in edited_tables():
            raise UsageError(f"a CPU's default size, laptop, does not read your {table}; pass --preset tiny, or laptop")

    resumed_with_cut = bool(saved and saved.long_documents == "cut" and not new_run)
    if new_run and saved and without_flags.recipe.pair_mask:  # it would flatter the last validation against the first
        without_flags = laid_over(without_flags, {"set": ["pair_mask=false"]})
    config = with_flags(without_flags, given, keep_cut=resumed_with_cut)
    if saved and saved.fit_memory:  # it was fitted once, and the same flags must give it again
        kept = [name for name in FITTED_SETTINGS if name not in flags and (name == "ngram_rows" or not new_run)]
        config = replace(config, **{name: getattr(saved, name) for name in kept})
    for cell in ("hashes", "token_classes") if saved and new_run and config.bigram else ():  # no shape would show it
        same = saved and getattr(config.recipe, cell) == getattr(saved.recipe, cell)
        require(same, f"--init-from: the table's rows were trained with other {cell}; drop that --set")
    if given.get("train_tokens") is not None:
        require("steps" not in flags, "--train-tokens sets the steps; drop it, or --steps")
        config = replace(config, steps=steps_for(config, given["train_tokens"]))

    check_config(config)
    if saved is None:  # a checkpoint's loop and rates stay its own
        config = with_what_follows(config, given)
    require_effect(config, flags, without_flags)
    return config


def _inherited_config(path: Path) -> Config:
    """--init-from: a checkpoint's settings, with the state that its schedule had reached frozen into them."""
    checkpoint, old = read_checkpoint(path), saved_config(path)
    advice = "fine-tune it with the source in its log"
    require(is_own_model(checkpoint, old), f"the model that wrote {path} is not this file's; {advice}")
    recipe = _in_this_source(old.recipe)  # the schedule and the optimizers are this file's, so an edit of them counts
    for cell in _MODEL_CELLS:
        same = getattr(recipe, cell) == getattr(old.recipe, cell)
        require(same, f"the {cell} of {path} and of this file's {recipe.name} differ; {advice}")

    step = checkpoint["progress"]["step"]
    validated = validation_plan(old, step)
    trained = plan_step(old, min(step, old.steps - 1))
    history = zip(*window_history(old, validated.stage), strict=True)
    # What counts the old run's steps, or names its output and its hardware, starts afresh.
    afresh = {name for recipe in RECIPES.values() for name in recipe.step_counts if name != "steps"}
    afresh |= {"out", "run_id", "device", "tensorboard", "wandb", "checkpoint_at_end"}
    return replace(
        old,
        recipe=recipe,
        init_from=str(path),
        windows=tuple(trained.window_tokens.values()),
        earlier_windows=tuple(itertools.chain(*history)),
        val_window=validated.window_tokens["long"],
        untied=not validated.tied,
        loop_start=0.0 if validated.loop_passes > 1 else old.loop_start,
        **{name: getattr(Config, name) for name in afresh},
    )


def _suits_only_tiny(given: dict[str, Any]) -> bool:
    """For flags that have been refused: were they meant for the whole recipe, which a CPU's default size lacks?"""
    if given.get("preset") or wants_gpu(given.get("device", "auto")):
        return False
    try:
        make_config(given | {"preset": ["tiny"]})
    except UsageError:
        return False
    return True


def resolve(given: dict[str, Any], resume: str | None = None) -> tuple[Config, Path | None, str | None]:
    """A command's settings, the checkpoint to go on from, and the text of the tokenizer."""
    if resume == "auto":
        require("run_id" in given, "--resume auto needs a fixed --run-id")
        folder = Path(given.get("out", Config.out), given["run_id"])
        resume = str(folder) if list_checkpoints(folder) else None
    path = newest_good(Path(resume)) if resume else None
    saved = None
    if path:
        if obstacle := read_checkpoint(path).get("not_resumable"):
            raise UsageError(f"{path} cannot be resumed: {obstacle}")
        saved = saved_config(path)
        folder = path.resolve().parent
        if folder.name == saved.run_id or (folder / "metrics.jsonl").exists():  # the run follows it, moved or renamed
            saved = replace(saved, out=os.path.relpath(folder.parent), run_id=folder.name)
    elif given.get("init_from"):
        start = Path(given["init_from"])
        given = given | {"init_from": str(start / BEST_NAME if (start / BEST_NAME).is_file() else newest_good(start))}
        saved = _inherited_config(Path(given["init_from"]))

    data = given.get("data", saved.data if saved else Config.data)
    weights = path or (Path(given["init_from"]) if given.get("init_from") else None)
    tokenizer, follows = _find_tokenizer(data, given.get("tokenizer"), weights, new_run=path is None)
    for name, value in follows.items():
        require(value is not None or name in given, f"{flag(name)} is needed: the tokenizer has no one special token")
        agrees = value is None or given.get(name, value) == value
        require(agrees, f"{flag(name)} {given.get(name)} does not suit the data's tokenizer; drop that flag")
    try:
        config = make_config(follows | given, saved, new_run=path is None)
    except UsageError as error:
        if saved or "--preset tiny" in str(error) or not _suits_only_tiny(follows | given):
            raise
        raise UsageError(f"{error} (a CPU's default size is laptop; these flags suit --preset tiny)") from None
    if path and saved:
        require_same_run(config_data(saved), config, path)
    return config, path, tokenizer
