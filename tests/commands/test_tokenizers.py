"""Shards for any tokenizer, and the record that tells the trainer which."""

import json
import shutil
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from preparing import LINES, TEXTS, documented_commands, prepared, saved, tokens_in
from support import refusal, toy_flags
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import train_gpt as tg
from data import _encode, _vocabulary, prepare

GPT2_RECORD = {"tokenizer": "gpt2", "vocab_size": 50257, "document_start": 50256}


@pytest.fixture
def text(tmp_path):
    return saved(tmp_path / "a.jsonl", LINES)


def record_of(folder):
    return json.loads((folder / "vocabulary.json").read_text())


def decoded(folder, kind):
    """The documents, with nothing but what the folder says of itself."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = np.array(tokens_in(folder, kind))
    documents = np.split(tokens, np.flatnonzero(tokens == record_of(folder)["document_start"]))[1:]
    return [tokenizer.decode(document[1:].tolist()) for document in documents]


def word_tokenizer(path, special=("</s>",), words=("?", "a", "b")):
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(special))
    return saved(path, tokenizer.to_str())


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "corpus.jsonl", "\n".join(json.dumps({"text": f"{i**9} {TEXTS[i % 60]}"}) for i in range(2000)))
    saved(tmp_path / "more.jsonl", LINES)
    for arguments in documented_commands("data.md", "Tokenizers"):
        prepare.run(arguments)
    first, second = tmp_path / "data/corpus", tmp_path / "data/more"
    assert record_of(first) == {"tokenizer": "tokenizer.json", "vocab_size": 2048, "document_start": 2047}
    assert sorted(decoded(second, "train") + decoded(second, "val")) == sorted(TEXTS)  # <|endoftext|> stayed text
    for name in ("vocabulary.json", "tokenizer.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_training_is_reproducible_and_never_sees_the_validation_text(text, tmp_path):
    first, again = (prepared(tmp_path, text, "--train-tokenizer", 300, out=out) for out in ("first", "again"))
    assert all(path.read_bytes() == (again / path.name).read_bytes() for path in first.iterdir())

    # Only its training side, with other validation text that would win many merges.
    train = saved(tmp_path / "train.json", json.dumps(decoded(first, "train")))
    other = prepared(tmp_path, train, "--val", saved(tmp_path / "val.txt", "zqzq " * 999), "--train-tokenizer", 300)
    assert (other / "tokenizer.json").read_bytes() == (first / "tokenizer.json").read_bytes()

    # The end of a single book is held out too.
    book = saved(tmp_path / "book.txt", "one two " * 2000 + "zqzq " * 100)
    out = prepared(tmp_path, book, "--train-tokenizer", 5000, out="book")
    vocab = Tokenizer.from_file(str(out / "tokenizer.json")).get_vocab()
    assert "zq" not in vocab and record_of(out)["vocab_size"] == len(vocab) < 300


@pytest.mark.parametrize("given_as", ["file", "folder", "hub name"])
def test_a_tokenizers_own_padding_and_marks_are_left_out(given_as, tmp_path, monkeypatch):
    path = word_tokenizer(tmp_path / "tok" / "tokenizer.json", ["<s>", "</s>"])
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=20)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    saved(path, "\ufeff" + tokenizer.to_str(pretty=True))
    monkeypatch.setattr(_vocabulary, "hf_hub_download", lambda *asked: {("our/model", "tokenizer.json"): path}[asked])
    name = {"file": path, "folder": path.parent, "hub name": "our/model"}[given_as]

    val = saved(tmp_path / "val.txt", "b")
    out = prepared(tmp_path, saved(tmp_path / "a.txt", "a b </s> a"), "--val", val, "--tokenizer", name)
    assert tokens_in(out, "train") == [4, 1, 2, 0, 0, 0, 1]  # "</", "s" and ">" are unknown words
    assert record_of(out) == {"tokenizer": "tokenizer.json", "vocab_size": 5, "document_start": 4}
    kept = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert kept.truncation is None and kept.padding is None


def test_the_start_stays_text_where_the_model_has_it_as_a_piece(tmp_path):
    tokenizer = Tokenizer(models.Unigram([("</s>", 0.0), *((letter, -1.0) for letter in "?a</s>")], unk_id=1))
    tokenizer.add_special_tokens(["</s>"])
    vocabulary = _vocabulary.find_vocabulary(str(saved(tmp_path / "t.json", tokenizer.to_str())))
    assert vocabulary.start == 0 and vocabulary.encode("a</s>a").tolist() == [2, 3, 4, 5, 6, 2]


@pytest.mark.parametrize("prepends", [False, True])
def test_a_long_text_gets_the_tokens_of_the_whole(prepends, tmp_path, monkeypatch):
    monkeypatch.setattr(_encode, "JOB_CHARACTERS", 300)
    tokenizer = Tokenizer(models.BPE({"a": 0, ".": 1, " ": 2, ". ": 3}, [(".", " ")]))  # merges across a word's end
    if prepends:  # as Llama's does
        tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.add_special_tokens(["<eos>"])
    text = "".join(np.random.RandomState(0).choice(["a ", "a. "], 3000))
    (tokens,) = prepare.tokenized([text], str(saved(tmp_path / "t.json", tokenizer.to_str())))
    assert tokens.tolist() == [4, *tokenizer.encode(text).ids]


@pytest.mark.parametrize("special", [["[PAD]", "[MASK]"], ["</s>", "<eos>"]], ids=["none", "ambiguous"])
def test_an_unclear_document_start_is_asked_for(special, text, tmp_path, monkeypatch, capsys):
    flags = text, "--tokenizer", word_tokenizer(tmp_path / "t.json", special)
    message = refusal(prepare.main, monkeypatch, capsys, *flags, "--out", tmp_path / "out")
    assert str(special) in message and "--document-start" in message
    for start in (special[1], 4):
        out = prepared(tmp_path, *flags, "--document-start", start, "--overwrite")
        assert record_of(out)["document_start"] == tokens_in(out, "train")[0] == 4
    assert record_of(prepared(tmp_path, text, "--tokenizer", out, out="next"))["document_start"] == 4


def test_16_bits_are_the_limit(tmp_path, monkeypatch, capsys):
    def tokenizer(ids):
        return word_tokenizer(tmp_path / "t.json", words=["?", *map(str, range(1, ids - 1))])

    flags = saved(tmp_path / "a.txt", "65534 7"), "--val", saved(tmp_path / "b.txt", "1"), "--tokenizer"
    assert tokens_in(prepared(tmp_path, *flags, tokenizer(65536)), "train") == [65535, 65534, 7]
    assert "65,537 ids" in refusal(prepare.main, monkeypatch, capsys, *flags, tokenizer(65537), "--out", tmp_path / "o")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tokenizer missing.json", "does not exist"),
        ("--tokenizer a.jsonl", "is not a Hugging Face tokenizer.json"),
        ("--tokenizer .", "holds neither"),
        ("--tokenizer other", "vocab.json is not GPT-2's"),
        ("--tokenizer t.json --document-start 4", "no such token"),
        ("--document-start 4", "GPT-2's documents start with"),
        ("--train-tokenizer 256", "must be from 257 to 65536"),
        ("--train-tokenizer 300 --tokenizer t.json", "leave out --tokenizer"),
        ("tokens.bin --train-tokenizer 300", "needs text"),
        ("tokens.bin --tokenizer t.json", "token 4 at offset 4, outside the tokenizer's 4 ids"),
    ],
)
def test_refusals(flags, words, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    word_tokenizer(tmp_path / "t.json")
    saved(tmp_path / "other" / "vocab.json", '{"a": 0}')
    saved(tmp_path / "tokens.bin", np.arange(99, dtype="<u2").tobytes())
    assert words in refusal(prepare.main, monkeypatch, capsys, text, *flags.split(), "--out", "out")


def test_gpt2_is_known_in_any_layout_and_needs_no_extra(text, tmp_path, monkeypatch, capsys):
    merges, vocab = (hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json"))
    tokenizer = Tokenizer(models.BPE.from_file(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    path = saved(tmp_path / "tok" / "tokenizer.json", tokenizer.to_str())
    outs = [prepared(tmp_path, text, "--tokenizer", path, out="json")]

    monkeypatch.setitem(sys.modules, "tokenizers", None)
    for file in (merges, vocab):
        shutil.copy(file, path.parent)
    outs += [prepared(tmp_path, text, "--tokenizer", path.parent, out="folder"), prepared(tmp_path, text)]
    for out in outs:
        assert record_of(out) == GPT2_RECORD and not (out / "tokenizer.json").exists()
        assert tokens_in(out, "train") == tokens_in(outs[-1], "train")
    for flags in (["--tokenizer", path], ["--train-tokenizer", 300]):
        assert "pip install tokenizers" in refusal(prepare.main, monkeypatch, capsys, text, *flags, "--out", tmp_path)


def test_a_record_goes_with_its_shards(text, tmp_path):
    tokens = saved(tmp_path / "tokens.bin", np.arange(99, dtype="<u2").tobytes())

    def json_files(*args):
        return sorted(path.name for path in prepared(tmp_path, *args, "--overwrite").glob("*.json"))

    assert json_files(text, "--train-tokenizer", 300) == ["tokenizer.json", "vocabulary.json"]
    assert json_files(tokens, "--tokenizer", tmp_path / "out") == ["tokenizer.json", "vocabulary.json"]
    assert json_files(tokens) == []  # nothing says whose tokens these are
    json_files(text, "--train-tokenizer", 300)
    assert json_files(text) == ["vocabulary.json"] and record_of(tmp_path / "out") == GPT2_RECORD


def test_shards_as_input_keep_their_tokenizer(text, tmp_path, monkeypatch, capsys):
    first = prepared(tmp_path, text, "--train-tokenizer", 270, out="first")
    other = prepared(tmp_path, saved(tmp_path / "b.txt", "just a few other words " * 50), "--train-tokenizer", 270)
    assert record_of(other) == record_of(first)  # so only the tokenizers themselves differ
    for flags in ([], ["--tokenizer", other]):
        message = refusal(prepare.main, monkeypatch, capsys, first, *flags, "--out", tmp_path / "again")
        assert "another tokenizer" in message
    again = prepared(tmp_path, first, "--tokenizer", first, out="again")
    assert sorted(decoded(again, "train") + decoded(again, "val")) == sorted(TEXTS)


def test_training_takes_the_shards_tokenizer_and_refuses_another(text, tmp_path, monkeypatch, capsys):
    ours, other = (prepared(tmp_path, text, "--train-tokenizer", size, out=str(size)) for size in (300, 290))
    flags = toy_flags(out=tmp_path, depth=2, steps=4, repeat_data=True, checkpoint_at_end=True)[2:]  # no --vocab-size
    assert tg.run([*flags, "--data", str(ours), "--run-id", "x"]) == 0
    checkpoint = tg.read_checkpoint(tg.find_checkpoint(tmp_path / "x"))
    assert (checkpoint["settings"]["vocab_size"], checkpoint["settings"]["document_start"]) == (300, 299)
    assert checkpoint["tokenizer"] == (ours / "tokenizer.json").read_text()

    for wrong, words in (
        (["--data", ours, "--tokenizer", other], "have different tokenizers"),
        (["--data", other, "--init-from", tmp_path / "x"], "have different tokenizers"),
        (["--data", prepared(tmp_path, text, out="gpt2"), "--init-from", tmp_path / "x"], "have different tokenizers"),
        (["--data", ours, "--vocab-size", 50257], "does not suit the data's tokenizer"),
    ):
        assert words in refusal(tg.main, monkeypatch, capsys, *flags, *wrong)
