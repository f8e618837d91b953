"""Write a checkpoint as a folder that Hugging Face transformers and lm-eval load, without this project."""

import argparse
import importlib
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

if __spec__ is None:  # started by path
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(importlib.import_module("tools.common.scripts").start("tools.export"))

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_model, read_checkpoint

from .common import scripts
from .common.cli import note, unwind_on_signals
from .hf.linear_modules import move_into_modules
from .hf.portable_source import WRAPPER, source_files
from .inference.edits import edited_kernel, require_stock_pointer
from .inference.text import need_packages, parse_tokenizer
from .inference.trained import Trained, model_parser

# Paths and names, which should not be published by accident
_PRIVATE_SETTINGS = ("data", "out", "tokenizer", "run_id", "init_from")
_STAGING = ".export-"
_SHARD_BYTES = 5 * 10**9  # a larger tensor gets a file to itself


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _write_configs(trained: Trained, folder: Path, pad_id: int) -> None:
    config = trained.config
    settings = tg.config_data(config)
    special = {"bos_token_id": config.start_token, "eos_token_id": config.start_token, "pad_token_id": pad_id}
    model_config = {
        "model_type": "looped_gpt",
        "architectures": ["LoopedGPTForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{WRAPPER}.LoopedGPTConfig",
            "AutoModelForCausalLM": f"{WRAPPER}.LoopedGPTForCausalLM",
        },
        "loop_passes": trained.plan.loop_passes,
        "dtype": str(trained.model.head.dtype).removeprefix("torch."),
        "vocab_size": config.padded_vocab,
        "hidden_size": config.dim,
        "num_hidden_layers": len(trained.model.blocks),
        # Where lm-eval cuts a text. The model itself takes any length, through its sliding windows.
        "max_position_embeddings": max(2048, *trained.plan.window_tokens.values()),
        "tie_word_embeddings": False,
        **special,
        "step": trained.plan.step,
        "edited_kernel": edited_kernel(),
        "settings": {name: value for name, value in settings.items() if name not in _PRIVATE_SETTINGS},
    }
    _write_json(folder / "config.json", model_config)

    # The padding of the vocabulary takes part in the softmax, as in training, but is no text.
    padding = list(range(trained.real_vocab(), config.padded_vocab))
    _write_json(folder / "generation_config.json", special | {"suppress_tokens": padding or None})


def _gpt2_tokenizer(folder: str | None) -> Any:
    """The trainer's tiktoken encoding, as a tokenizers.Tokenizer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # That library writes each byte as a printable character. In their order, those are GPT-2's first 256 tokens.
    tokens = tg.load_tokenizer(folder).decode_tokens_bytes(range(tg.GPT2_VOCAB))
    characters = dict(zip(b"".join(tokens[:256]), sorted(pre_tokenizers.ByteLevel.alphabet()), strict=True))
    vocabulary = {token.decode("latin-1").translate(characters): index for index, token in enumerate(tokens)}

    # tiktoken merges any two neighbours that make a token, the lowest id first.
    halves = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _write_tokenizer(trained: Trained, folder: Path) -> int:
    """Returns the padding token's id."""
    from tokenizers.processors import TemplateProcessing

    if trained.own_tokenizer:
        tokenizer = parse_tokenizer(trained.own_tokenizer, "the checkpoint's tokenizer")
    else:
        tokenizer = _gpt2_tokenizer(trained.config.tokenizer)
    start_id = trained.config.start_token
    start = tokenizer.id_to_token(start_id)
    if start is None:  # the shards used an id past the tokenizer's own
        start = "<|document_start|>"
    tokenizer.add_special_tokens([start])
    tg.require(tokenizer.token_to_id(start) == start_id, f"the tokenizer has no token {start_id} to start documents")

    # Collators leave padding out of the loss. Were it the end token too, a fine-tuned model would not learn to stop.
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    pad = next((name for name in special if name.strip("<|>[]").lower() == "pad" and name != start), "<|pad|>")
    tokenizer.add_special_tokens([pad])

    # Every text that the model has seen began with the document start.
    tokenizer.post_processor = TemplateProcessing(
        single="start $A",
        pair="start $A start $B",
        special_tokens=[{"id": "start", "ids": [start_id], "tokens": [start]}],
    )
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": start,
        "eos_token": start,
        "pad_token": pad,
        "padding_side": "left",  # as `generate` needs it
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    _write_json(folder / "tokenizer_config.json", tokenizer_config)
    return tokenizer.token_to_id(pad)


def _write_weights(trained: Trained, folder: Path) -> None:
    """safetensors writes from a tensor's own memory, so the n-gram table streams from the checkpoint's mapping."""
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    model = trained.model
    move_into_modules(model)
    named = [*model.named_parameters(), *model.named_buffers()]
    if trained.config.recipe.token_classes:  # the export must not need the tokenizer for them
        named.append(("token_classes", torch.from_numpy(trained.loader.classes)))
    tensors = {f"gpt.{name}": tensor.detach().contiguous() for name, tensor in named}
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        try:
            save_file({name: tensors[name] for name in names}, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / file).chmod((folder / "config.json").stat().st_mode)  # it is created for its owner alone
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _require_room(out: Path, names: Sequence[str]) -> None:
    """Other weights count too: transformers might load them in place of these."""
    taken = [out / name for name in names if (out / name).exists() or (out / name).is_symlink()]
    taken += sorted(out.glob("model*.safetensors*"))
    if taken:
        raise tg.UsageError(f"{taken[0]} exists, and nothing is overwritten; give another --out")


def _write_folder(trained: Trained, out: Path) -> None:
    """All of the files or none: they are moved into `out` only once all are written."""
    out.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in out.glob(f"{_STAGING}*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=out) as name:
        staging = Path(name)
        try:
            pad_id = _write_tokenizer(trained, staging) if trained.has_tokenizer() else trained.config.start_token
            _write_configs(trained, staging, pad_id)
            for file, text in source_files(tg.own_source()).items():
                (staging / file).write_text(text, encoding="utf-8")
            _require_room(out, sorted(path.name for path in staging.iterdir()))  # before the slow part
            _write_weights(trained, staging)
        except OSError as error:
            raise tg.UsageError(f"cannot write {out} ({error})") from error
        for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):  # that one marks it whole
            path.rename(out / path.name)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = model_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="no file in it is overwritten")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="unset: the one it was trained in")
    parser.set_defaults(device="cpu")
    return parser.parse_args(argv)


def run(argv: Sequence[str]) -> None:
    args = _parse(argv)
    need_packages("safetensors", "tokenizers")
    tg.require(args.out.is_dir() or not args.out.exists(), f"--out {args.out} is a file; give a folder")
    _require_room(args.out, ["config.json"])
    if args.precision is None:  # the run's setting may be "auto", which means another thing on this machine
        head = read_checkpoint(find_model(args.checkpoint))["weights"].get("head")
        args.precision = "bf16" if head is not None and head.dtype == torch.bfloat16 else "fp32"

    trained = Trained(args)
    require_stock_pointer(trained.config)
    _write_folder(trained, args.out)
    if not trained.has_tokenizer():
        note("no tokenizer was written: this model was trained on bare token ids")
    print(f"Wrote {args.out}. Load it with: AutoModelForCausalLM.from_pretrained(DIR, trust_remote_code=True)")


def main() -> int:
    unwind_on_signals()
    return scripts.guarded(__spec__.name, run)


if __name__ == "__main__":
    sys.exit(main())
