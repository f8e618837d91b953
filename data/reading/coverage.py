"""How much of a text a tokenizer loses: as unknown tokens, or by dropping what it has no token for."""

import json
import unicodedata
from typing import Any

import numpy as np

from train_gpt import require

from ..common.vocabulary import encoding_of
from .hub import Place

MOST_LOST = 0.2  # of the characters other than blanks
WINDOW = 4096  # characters
FIRST_WINDOWS = 256  # are all measured
STRIDE = 31  # after those, one window in this many: finding a token's place is slow
ENOUGH = 10_000_000  # characters, after which the verdict need not wait for the input's end


def unknown_id(tokenizer: Any) -> int | None:
    model = json.loads(tokenizer.to_str())["model"]
    return tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")


class Coverage:
    """Of one input. It counts characters, since one unknown token may stand for a whole sentence."""

    def __init__(self, given: Place, tokenizer: Any, unknown: int | None) -> None:
        self.given = given
        self.tokenizer = tokenizer
        self.unknown = unknown
        self.windows = 0
        self.characters = 0
        self.lost = 0

    def add(self, text: str) -> None:
        for start in range(0, len(text), WINDOW):
            self.windows += 1
            if self.windows <= FIRST_WINDOWS:
                self._measure(text[start : start + WINDOW], 1)
            elif self.windows % STRIDE == 0:
                self._measure(text[start : start + WINDOW], STRIDE)
        if self.characters > ENOUGH:
            self.checked_loss()

    def _measure(self, text: str, weight: int) -> None:
        text = unicodedata.normalize("NFC", text)  # an accent that the tokenizer joins to its letter is not lost
        encoding = encoding_of(self.tokenizer, text, with_offsets=True)
        is_kept = np.zeros(len(text), bool)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_kept[start:end] = token != self.unknown
        is_visible = np.array([not character.isspace() for character in text])
        self.characters += weight * int(is_visible.sum())
        self.lost += weight * int((is_visible & ~is_kept).sum())

    def checked_loss(self) -> float:
        share = self.lost / max(1, self.characters)
        require(
            share <= MOST_LOST,
            f"the tokenizer turns {share:.0%} of the characters in {self.given} into unknown tokens or drops them, "
            f"where the limit is {MOST_LOST:.0%}; choose another --tokenizer, or --train-tokenizer N",
        )
        return share
