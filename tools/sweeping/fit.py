"""--fit-memory, once for a whole sweep. If each variant fitted itself, they would differ in more than their flags."""

from collections.abc import Collection, Iterable

import train_gpt as tg
from looped_nanogpt.run.memory import fit_in, tightest

from ..common.cli import UsageError
from ..runs.logs import Run
from .variants import Fork, Stock


def _logged_fit(run: Run) -> dict[str, int]:
    return fit_in(run.header_line(r"Fitted to \d+ GiB") or "")


def _is_tighter(fit: dict[str, int], name: str, value: int) -> bool:
    return name in fit and tightest(fit, {name: value})[name] != value


def common_fit(
    trainers: dict[str, Stock | Fork], waiting: Collection[str], earlier: Iterable[tuple[str, Run]], ranks: int
) -> str:
    """The flags that every variant has room with. `earlier` are the runs that stay, each with its variant's name."""
    earlier = list(earlier)
    fit = tightest(*(trainers[name].fit(ranks) for name in waiting), *(_logged_fit(run) for _, run in earlier))
    flags = " ".join(f"{tg.flag(name)} {value}" for name, value in fit.items())

    for variant, trainer in trainers.items():
        if isinstance(trainer, Stock) and not trainer.config.fit_memory:
            for name in trainer.unflagged(fit):
                if _is_tighter(fit, name, getattr(trainer.config, name)):
                    remedy = "give all the variants --fit-memory, or those flags"
                    raise UsageError(f"variant {variant} is not fitted to the memory, and others get {flags}; {remedy}")
    for variant, run in earlier:
        for name in trainers[variant].unflagged(fit):
            value = run.settings.get(name)
            has_it = name != "ngram_rows" or _has_ngram_table(run)
            if has_it and isinstance(value, int) and _is_tighter(fit, name, value):
                remedy = "change --out, to run them all alike"
                raise UsageError(f"{run.file} had {tg.flag(name)} {value}, and the runs to come need {flags}; {remedy}")
    return flags


def _has_ngram_table(run: Run) -> bool:
    recipe = run.settings.get("recipe")
    return bool(run.settings.get("bigram")) and isinstance(recipe, dict) and recipe.get("table") == "ngram"
