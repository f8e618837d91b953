"""Tells tokenizers apart, by what they do to a text."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from train_gpt import are_gpt2_tokens, json_sha256, require

_GPT2_MERGES = "fd2c195f0d665139b043363895bc13aa4dc3efa28065b217b6c1de6936484e52"


def are_gpt2_merges(merges: Sequence[str | list[str]]) -> bool:
    return json_sha256([pair if isinstance(pair, str) else " ".join(pair) for pair in merges]) == _GPT2_MERGES


def _tokenizer_rules(text: str) -> dict[str, Any]:
    """All in a tokenizer.json that decides which ids a text gets.

    Padding, truncation, dropout and added marks are never applied, and a special token's name is ordinary text.
    """
    content = json.loads(text, parse_float=np.float32)  # a Unigram model's scores lose their last digit when saved
    added = content.get("added_tokens") or []
    return {
        "normalizer": content.get("normalizer"),
        "pre_tokenizer": content.get("pre_tokenizer"),
        "model": content["model"] | {"dropout": None},
        "special": {token["content"]: token["id"] for token in added if token.get("special")},
        "added": [token for token in added if not token.get("special")],
    }


def is_gpt2_tokenizer(text: str) -> bool:
    """Does this tokenizer.json give every text the ids that GPT-2's does? Its tokens alone do not settle that."""
    rules = _tokenizer_rules(text)
    model = rules["model"]
    words = rules["pre_tokenizer"] or {}
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    return (
        not (rules["normalizer"] or rules["added"] or affixes)
        and (words.get("type"), words.get("use_regex", True), words.get("add_prefix_space"))
        == ("ByteLevel", True, False)
        and are_gpt2_merges(model.get("merges", []))
        and are_gpt2_tokens(model["vocab"] | rules["special"])
    )


def same_tokenizer(one: str, other: str) -> bool:
    """Do two tokenizer.json give every text the same ids? The library first brings them to one layout."""
    if one == other:
        return True
    require(importlib.util.find_spec("tokenizers"), "comparing two tokenizers needs a package: pip install tokenizers")
    from tokenizers import Tokenizer

    first, second = (_tokenizer_rules(Tokenizer.from_str(text).to_str()) for text in (one, other))
    return first == second


def other_than_gpt2(text: str) -> str | None:
    """The text of a tokenizer's file, or None if it is GPT-2's tokenizer.json or vocab.json."""
    content = json.loads(text)
    if isinstance(content.get("model"), dict):
        return None if is_gpt2_tokenizer(text) else text
    require(are_gpt2_tokens(content), "it is neither GPT-2's vocab.json nor a tokenizer.json")
    return None
