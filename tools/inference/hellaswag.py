"""HellaSwag (Zellers et al., 2019): which of an item's endings does the model find likeliest?"""

import codecs
import json
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from train_gpt import UsageError, require

from .trained import Trained


class Item(NamedTuple):
    context: str
    endings: list[str]
    label: int


def read_items(path: Path) -> list[Item]:
    contents = path.read_bytes()
    utf16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    require(not utf16, f"{path} is UTF-16 text; save it as UTF-8")
    require(b"\0" not in contents, f"{path} is a binary file; --hellaswag takes JSON Lines, not compressed")
    items = []
    for number, line in enumerate(contents.splitlines(), 1):
        if not line.decode("utf-8-sig", "replace").strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line.decode("utf-8-sig"))
            context, endings, label = row["ctx"], row["endings"], str(row["label"]).removesuffix(".0")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UsageError(f"{where}: not a UTF-8 JSON object with ctx, endings and label ({error})") from error
        texts = isinstance(endings, list) and all(isinstance(text, str) for text in (context, *endings))
        require(texts, f"{where}: ctx must be a string, and endings a list of strings")
        require(label in map(str, range(len(endings))), f"{where}: the label {label!r} is not the index of an ending")
        items.append(Item(context, endings, int(label)))
    require(items, f"{path} holds no items")
    return items


def score(trained: Trained, items: list[Item]) -> dict[str, float]:
    """Accuracy by an ending's mean loss per token, as llm.c reports it, and by its total loss."""
    tokenizer, by_mean, by_total = trained.tokenizer(), 0, 0
    start = trained.config.start_token
    for item in tqdm(items, unit=" items", leave=False, disable=None):
        context = [start, *tokenizer.encode_ordinary(item.context)]
        # An ending is encoded after its context, since some tokenizers treat the start of a text differently.
        texts = [[start, *tokenizer.encode_ordinary(f"{item.context} {ending}")] for ending in item.endings]
        runs = [context + text[len(context) :] for text in texts]
        losses = trained.losses(runs, skip=len(context) - 1).split([len(run) - len(context) for run in runs])
        means, totals = [x.mean().item() for x in losses], [x.sum().item() for x in losses]
        by_mean += means.index(min(means)) == item.label
        by_total += totals.index(min(totals)) == item.label
    return {"hellaswag": by_mean / len(items), "hellaswag_by_total": by_total / len(items), "items": len(items)}
