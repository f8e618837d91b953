"""Resizes an exported model's vocabulary, in every table that has a row for each id. An export has a copy."""

from dataclasses import replace

import torch
from torch import Tensor, nn

import train_gpt as tg


def _resized(table: Tensor, old: tg.Config, new: tg.Config) -> Tensor:
    """New tokens start at the mean of the others, so that the model predicts about what it did."""
    mean = table[: old.vocab_size].float().mean(0)
    has_padding = old.padded_vocab > old.vocab_size + old.recipe.pointer
    rows = torch.empty(new.padded_vocab, table.shape[1], dtype=table.dtype, device=table.device)
    rows[: new.vocab_size] = mean
    rows[new.vocab_size :] = table[-1] if has_padding else mean  # padding has learnt to be unlikely
    kept = min(old.vocab_size, new.vocab_size)
    rows[:kept] = table[:kept]
    if old.recipe.pointer:  # its gate is the first id after the tokens
        rows[new.vocab_size] = table[old.vocab_size]
    return rows


@torch.no_grad()
def resize_vocabulary(model: tg.GPT, size: int) -> tg.Config:
    """Returns the model's new settings."""
    old = model.config
    if not old.start_token < size <= tg.LIMITS["vocab_size"]:
        limit = tg.LIMITS["vocab_size"]
        raise ValueError(f"{size} tokens: there must be more than the document start, {old.start_token}, up to {limit}")
    tables = model.get_submodule("embed_tokens"), model.get_submodule("lm_head")
    if [type(table) for table in tables] != [nn.Embedding, nn.Linear]:
        raise ValueError("resize the vocabulary before adding an adapter")
    model.config = new = replace(old, vocab_size=size, document_start=old.start_token)

    for name, table in model.named_parameters():
        if name in ("embed_tokens.weight", "lm_head.weight") or name.endswith(".value_embed"):
            table.data = _resized(table.data, old, new)
            table.grad = None
    vars(tables[0])["num_embeddings"] = vars(tables[1])["out_features"] = new.padded_vocab
    if old.recipe.token_classes:  # each new token is a class of its own
        classes = model.get_buffer("token_classes")[: min(old.vocab_size, size)]
        added = torch.arange(len(classes), new.padded_vocab, device=classes.device)
        model.register_buffer("token_classes", torch.cat((classes, added)))
    return new
