"""Checkpoints for the tests of the tools that read them, made without training."""

import json
import re
import shlex
import string
from random import Random

import numpy as np
import torch
from support import CPU, NO_LOG, ROOT, STOCK, toy_settings, write_shard
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import train_gpt as tg
from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.run.data import scan_shard
from tools.inference.trained import Trained, checkpoint_parser


def load(path, *flags):
    return Trained(checkpoint_parser("").parse_args([str(path), *map(str, flags)]))


def random_checkpoint(folder, trainer=STOCK, spread=0.2, **settings):
    """A finished toy run's checkpoint, and its Trainer. Every weight has been moved off its start."""
    config = trainer.make_config(toy_settings(out=str(folder), run_id="x", **settings))
    kernels = trainer.FastKernels(CPU, torch.bfloat16 if config.precision == "bf16" else torch.float32)
    run = trainer.FastTrainer(config, trainer.World(CPU), kernels, np.full(config.padded_vocab, -1))
    random = torch.Generator().manual_seed(0)
    for bank in run.optimizer.banks:
        bank.master.add_(torch.randn(bank.master.shape, generator=random), alpha=spread)
        bank.weight.copy_(bank.master)
    return trainer.save_resumable(run, NO_LOG, trainer.Progress(config.steps), trainer.Position()), run


def with_entries(path, **entries):
    """Rewrite a checkpoint with some of its keys set."""
    checkpoint = torch.load(path)
    table = None
    if "streamed" in checkpoint:
        whole = read_checkpoint(path)
        table = [("weight", whole["weights"]["ngram.table"]), *whole["optimizer"]["ngram.table"].items()]
    tg.write_checkpoint(checkpoint | entries, path, path.with_suffix(".tmp"), table)
    return path


SENTENCES = ["A man cuts the cake in two.", "Größe is 大きさ.", "The dog runs to the door, and the cat sleeps."]


def small_tokenizer(kind="bytes", size=300):
    """A BPE whose token 0 starts a document: over bytes as GPT-2's is, or over characters as SentencePiece's is."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        alphabet = list(string.printable.strip())
    options = dict(vocab_size=size, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(SENTENCES, trainers.BpeTrainer(**options))
    return tokenizer


def write_text_shard(folder, tokenizer):
    """A shard folder that records its tokenizer."""
    folder.mkdir(parents=True)
    write_shard(folder / "val_0.bin", [token for text in SENTENCES for token in (0, *tokenizer.encode(text).ids)])
    tokenizer.save(str(folder / "tokenizer.json"))
    vocabulary = {"tokenizer": "tokenizer.json", "vocab_size": tokenizer.get_vocab_size(), "document_start": 0}
    (folder / "vocabulary.json").write_text(json.dumps(vocabulary))
    return folder


def text_checkpoint(folder, tokenizer, **settings):
    """A checkpoint with a tokenizer of its own, and with its data in folder/data."""
    data = write_text_shard(folder / "data", tokenizer)
    vocabulary = dict(vocab_size=tokenizer.get_vocab_size(), document_start=0)
    path, run = random_checkpoint(folder, data=str(data), depth=3, **vocabulary, **settings)
    shards = {"val_0.bin": scan_shard(run.config, data / "val_0.bin")}
    return with_entries(path, tokenizer=tokenizer.to_str(), shards=shards)


def write_items(path, count):
    """HellaSwag items of random words, whose endings differ in length."""
    random = Random(0)
    words = " ".join(SENTENCES).split()

    def phrase():
        return " ".join(random.choices(words, k=random.randint(2, 3)))

    items = [dict(ctx=phrase(), endings=[phrase() for _ in range(4)], label=random.randrange(4)) for _ in range(count)]
    path.write_text("\n".join(map(json.dumps, items)))
    return items


def examples(language):
    """The code blocks of docs/using.md in one language."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "using.md").read_text(), re.DOTALL)


def example_arguments(start):
    """The arguments of the page's one command that starts so."""
    lines = "".join(examples("sh")).replace("\\\n", "").splitlines()
    (line,) = [line for line in lines if line.startswith(start)]
    return shlex.split(line.removeprefix(start), comments=True)
