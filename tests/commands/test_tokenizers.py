"""Shards for any tokenizer, and the record that tells the trainer which."""

import json
import math
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from preparing import (
    LINES,
    TEXTS,
    documented_commands,
    json_lines,
    notes,
    prepared,
    record_of,
    saved,
    texts_in,
    tokens_in,
)
from support import refusal, toy_flags
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import train_gpt as tg
from data import prepare
from data.common.vocabulary import find_vocabulary
from data.preparing.encode import encoded
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.start import full_run
from tools import evaluate

GPT2_RECORD = {"tokenizer": "gpt2", "vocab_size": 50257, "document_start": 50256}


@pytest.fixture
def text(tmp_path):
    return saved(tmp_path / "a.jsonl", LINES)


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
    assert sorted(texts_in(second, "train") + texts_in(second, "val")) == sorted(TEXTS)  # <|endoftext|> stayed text
    for name in ("vocabulary.json", "tokenizer.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_training_is_reproducible_and_never_sees_the_validation_text(text, tmp_path):
    first, again = (prepared(tmp_path, text, "--train-tokenizer", 300, out=out) for out in ("first", "again"))
    assert all(path.read_bytes() == (again / path.name).read_bytes() for path in first.iterdir())

    # Only its training side, with other validation text that would win many merges.
    train = saved(tmp_path / "train.json", json.dumps(texts_in(first, "train")))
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
    monkeypatch.setattr(
        "data.common.vocabulary.hf_hub_download", lambda *asked: {("our/model", "tokenizer.json"): path}[asked]
    )
    name = {"file": path, "folder": path.parent, "hub name": "our/model"}[given_as]

    val = saved(tmp_path / "val.txt", "b")
    out = prepared(tmp_path, saved(tmp_path / "a.txt", "a b </s>" + " a" * 20), "--val", val, "--tokenizer", name)
    assert tokens_in(out, "train") == [4, 1, 2, 0, 0, 0] + [1] * 20  # "</", "s" and ">" are unknown words
    assert record_of(out) == {"tokenizer": "tokenizer.json", "vocab_size": 5, "document_start": 4}
    kept = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert kept.truncation is None and kept.padding is None


def test_the_start_stays_text_where_the_model_has_it_as_a_piece(tmp_path):
    tokenizer = Tokenizer(models.Unigram([("</s>", 0.0), *((letter, -1.0) for letter in "?a</s>")], unk_id=1))
    tokenizer.add_special_tokens(["</s>"])
    vocabulary = find_vocabulary(str(saved(tmp_path / "t.json", tokenizer.to_str())))
    assert vocabulary.start == 0 and vocabulary.encode("a</s>a").tolist() == [2, 3, 4, 5, 6, 2]


@pytest.mark.parametrize("prepends", [False, True])
def test_a_long_text_gets_the_tokens_of_the_whole(prepends, tmp_path, monkeypatch):
    monkeypatch.setattr("data.preparing.encode.JOB_CHARACTERS", 300)
    tokenizer = Tokenizer(models.BPE({"a": 0, ".": 1, " ": 2, ". ": 3}, [(".", " ")]))  # merges across a word's end
    if prepends:  # as Llama's does
        tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.add_special_tokens(["<eos>"])
    text = "".join(np.random.RandomState(0).choice(["a ", "a. "], 3000))
    vocabulary = find_vocabulary(str(saved(tmp_path / "t.json", tokenizer.to_str())))
    (tokens,) = encoded([text], vocabulary)
    assert tokens.tolist() == [4, *tokenizer.encode(text).ids]


@pytest.mark.parametrize("special", [["[PAD]", "[MASK]"], ["</s>", "<eos>"]], ids=["none", "ambiguous"])
def test_an_unclear_document_start_is_asked_for(special, tmp_path, monkeypatch, capsys):
    text = saved(tmp_path / "a.txt", "a b " * 50)
    flags = text, "--tokenizer", word_tokenizer(tmp_path / "t.json", special)
    message = refusal(prepare.main, monkeypatch, capsys, *flags, "--out", tmp_path / "out")
    assert str(special) in message and "--document-start" in message
    for start in (special[1], 4):
        out = prepared(tmp_path, *flags, "--document-start", start, "--overwrite")
        assert record_of(out)["document_start"] == tokens_in(out, "train")[0] == 4
    assert record_of(prepared(tmp_path, text, "--tokenizer", out, out="next"))["document_start"] == 4


@pytest.mark.parametrize(("ids", "header", "dtype"), [(65536, (20240520, 1), "<u2"), (65537, (20240801, 7), "<u4")])
def test_shards_have_16_bits_for_as_long_as_those_hold_the_ids(ids, header, dtype, tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", words=["?", *map(str, range(1, ids - 1))])
    flags = saved(tmp_path / "a.txt", "65534 7"), "--val", saved(tmp_path / "b.txt", "1"), "--tokenizer", tokenizer
    (shard,) = prepared(tmp_path, *flags).glob("*train*.bin")
    expected = np.array([*header, 3, *[0] * 253], "<i4").tobytes() + np.array([ids - 1, 65534, 7], dtype).tobytes()
    assert shard.read_bytes() == expected and tg.open_shard(shard).tolist() == [ids - 1, 65534, 7]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tokenizer missing.json", "does not exist"),
        ("--tokenizer a.jsonl", "is not a Hugging Face tokenizer.json"),
        ("--tokenizer .", "holds neither"),
        ("--tokenizer other", "vocab.json is not GPT-2's"),
        ("--tokenizer t.json --document-start 4", "no such token"),
        ("--document-start 4", "GPT-2's documents start with"),
        ("--train-tokenizer 256", "must be from 257 to 1048576"),
        ("--train-tokenizer 300 --tokenizer t.json", "leave out --tokenizer"),
        ("tokens.bin --train-tokenizer 300", "needs text"),
        ("tokens.bin --tokenizer t.json", "token 4 at offset 4, outside the tokenizer's 4 ids"),
    ],
)
def test_refusals(flags, words, tmp_path, monkeypatch, capsys):
    text = saved(tmp_path / "a.jsonl", json_lines(["a b", "b a"]))
    monkeypatch.chdir(tmp_path)
    word_tokenizer(tmp_path / "t.json")
    saved(tmp_path / "other" / "vocab.json", '{"a": 0}')
    saved(tmp_path / "tokens.bin", np.arange(99, dtype="<u2").tobytes())
    assert words in refusal(prepare.main, monkeypatch, capsys, text, *flags.split(), "--out", "out")


def gpt2_file(name):
    return Path(hf_hub_download("openai-community/gpt2", name))


@pytest.fixture(scope="module")
def gpt2_json():
    tokenizer = Tokenizer(models.BPE.from_file(str(gpt2_file("vocab.json")), str(gpt2_file("merges.txt"))))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer.to_str()


@pytest.fixture
def gpt2_folder(tmp_path):
    (tmp_path / "gpt2").mkdir()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(gpt2_file(name), tmp_path / "gpt2" / name)
    return tmp_path / "gpt2"


def test_gpt2_is_known_in_any_layout_and_needs_no_extra(text, gpt2_json, gpt2_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    plain = prepared(tmp_path, text, out="plain")
    for name in (saved(tmp_path / "t.json", gpt2_json), gpt2_file("tokenizer.json"), gpt2_folder):
        out = prepared(tmp_path, text, "--tokenizer", name, "--overwrite")
        assert record_of(out) == GPT2_RECORD and not (out / "tokenizer.json").exists()
        assert tokens_in(out, "train") == tokens_in(plain, "train")
    for flags in (["--tokenizer", word_tokenizer(tmp_path / "words.json")], ["--train-tokenizer", 300]):
        assert "pip install tokenizers" in refusal(prepare.main, monkeypatch, capsys, text, *flags, "--out", tmp_path)


OTHER_RULES = {
    "digits": lambda rules: rules.update(
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, rules["pre_tokenizer"]],
        }
    ),
    "lower case": lambda rules: rules.update(normalizer={"type": "Lowercase"}),
    "prefix space": lambda rules: rules["pre_tokenizer"].update(add_prefix_space=True),
    "fewer merges": lambda rules: rules["model"].update(merges=rules["model"]["merges"][:100]),
    "added word": lambda rules: rules["added_tokens"].append(
        rules["added_tokens"][0] | {"content": "he", "id": 258, "special": False}
    ),
}


@pytest.mark.parametrize("change", OTHER_RULES)
def test_gpt2s_ids_with_other_rules_are_another_tokenizer(change, gpt2_json, gpt2_folder):
    rules = json.loads(gpt2_json)
    OTHER_RULES[change](rules)
    path = saved(gpt2_folder / "tokenizer.json", json.dumps(rules))  # beside GPT-2's own two files
    vocabulary = find_vocabulary(str(gpt2_folder))
    text = "In 1984 the clocks"
    assert vocabulary.record() == GPT2_RECORD | {"tokenizer": "tokenizer.json"}
    assert vocabulary.encode(text).tolist() == Tokenizer.from_file(str(path)).encode(text).ids
    assert vocabulary.encode(text).tolist() != tg.load_tokenizer().encode_ordinary(text)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("merges.txt", "#version: 0.2\nh e\n"),
        ("added_tokens.json", '{"<pad>": 50257}'),
        ("tokenizer_config.json", '{"add_prefix_space": true}'),
    ],
)
def test_gpt2s_vocabulary_among_other_rules_is_refused(name, content, gpt2_folder):
    saved(gpt2_folder / name, content)
    with pytest.raises(tg.UsageError, match=f"{name} is not GPT-2's"):
        find_vocabulary(str(gpt2_folder))


@pytest.mark.parametrize("name", ["added_tokens.json", "tokenizer_config.json"])
def test_rules_that_cannot_be_read_are_not_taken_for_gpt2s(name, gpt2_folder):
    saved(gpt2_folder / name, "\ufeff{\r\n}\r\n")
    assert find_vocabulary(str(gpt2_folder)).is_gpt2
    for content, cause in (
        ('{"add_prefix_space": tr', "damaged"),
        ("", "damaged"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ):
        saved(gpt2_folder / name, content)
        with pytest.raises(tg.UsageError, match=f"{name} is {cause}"):
            find_vocabulary(str(gpt2_folder))


def test_shards_know_their_tokenizer_by_its_rules_alone(text, tmp_path, monkeypatch, capsys):
    first = prepared(tmp_path, text, "--train-tokenizer", 300, out="first")
    rules = json.loads((first / "tokenizer.json").read_text())
    rules["model"]["merges"] = [" ".join(pair) for pair in rules["model"]["merges"]]  # as older libraries wrote them
    same = saved(tmp_path / "same.json", json.dumps(rules | {"decoder": None}, indent=2))
    assert tokens_in(prepared(tmp_path, first, "--tokenizer", same), "train") == tokens_in(first, "train")
    other = saved(tmp_path / "other.json", json.dumps(rules | {"normalizer": {"type": "Lowercase"}}))
    flags = "--tokenizer", other, "--out", tmp_path / "again"
    assert "another tokenizer" in refusal(prepare.main, monkeypatch, capsys, first, *flags)


def english_tokenizer(kind, path):
    """None has a decoder, and all but the first lose something of a text."""
    special = {"special_tokens": ["</s>", "<unk>"], "show_progress": False}
    byte_level = pre_tokenizers.ByteLevel
    model, words, trainer = {
        "bytes": (models.BPE(), byte_level(), trainers.BpeTrainer(initial_alphabet=byte_level.alphabet(), **special)),
        "words": (
            models.WordLevel(unk_token="<unk>"),
            pre_tokenizers.Whitespace(),
            trainers.WordLevelTrainer(**special),
        ),
        "dropping": (models.BPE(), pre_tokenizers.Whitespace(), trainers.BpeTrainer(**special)),
        "fusing": (models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer(unk_token="<unk>", **special)),
    }[kind]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = words
    tokenizer.train_from_iterator(notes(40), trainer)
    return saved(path, tokenizer.to_str())


@pytest.mark.parametrize("kind", ["bytes", "words", "dropping", "fusing"])
def test_the_validation_texts_bytes_are_recorded_for_each_token(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("data.preparing.encode.JOB_CHARACTERS", 300)
    texts = ["the  river\n\nruns é miles", "the river runs 日 miles. " * 40 + "Note"]
    flags = "--val", saved(tmp_path / "b.jsonl", json_lines(texts)), "--tokenizer"
    train = saved(tmp_path / "a.jsonl", json_lines(notes(40)))
    out = prepared(tmp_path, train, *flags, english_tokenizer(kind, tmp_path / "t.json"))

    tokens = tg.open_shard(out / "val_000000.bin")
    *sizes, crc = np.fromfile(out / "val_000000.sizes", "<u4")
    assert crc == zlib.crc32(tokens.data) and len(sizes) == len(tokens)
    second = np.flatnonzero(tokens == 0)[1]
    assert [sum(sizes[:second]), sum(sizes[second:])] == [len(text.encode()) for text in texts]
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert sum(sizes[: 1 + len(tokenizer.encode("the  river").ids)]) == len("the  river")

    assert not (prepared(tmp_path, train, "--overwrite") / "val_000000.sizes").exists()


@pytest.mark.parametrize("side", ["train", "val"])
@pytest.mark.parametrize("kind", ["words", "dropping", "fusing"])
def test_text_that_the_tokenizer_loses_is_refused(kind, side, tmp_path, monkeypatch, capsys):
    english = saved(tmp_path / "a.jsonl", json_lines(notes(40)))
    other = saved(tmp_path / "b.txt", "the river " + "河石园窗" * 10)  # one unknown token, if any, among known ones
    inputs = [other, "--val", english] if side == "train" else [english, "--val", other]
    flags = "--tokenizer", english_tokenizer(kind, tmp_path / "t.json"), "--out", tmp_path / "out"
    assert f"83% of the characters in {other} into unknown" in refusal(
        prepare.main, monkeypatch, capsys, *inputs, *flags
    )


def test_a_loss_is_measured_through_the_whole_input_and_a_small_one_is_told(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("data.reading.coverage.FIRST_WINDOWS", 10)
    flags = "--tokenizer", word_tokenizer(tmp_path / "t.json")
    late = saved(tmp_path / "late.jsonl", json_lines(["a b"] * 100 + ["x y"] * 900))
    assert "into unknown" in refusal(prepare.main, monkeypatch, capsys, late, *flags, "--out", tmp_path / "out")
    prepared(tmp_path, saved(tmp_path / "a.txt", "a b " * 12 + "x"), *flags)
    assert "warning: 4.0% of the characters" in capsys.readouterr().err


@pytest.mark.parametrize(("highest", "is_told"), [(255, True), (31_999, True), (50_000, False)])
def test_tokens_that_are_hardly_gpt2s_are_pointed_out(highest, is_told, tmp_path, capsys):
    prepared(tmp_path, saved(tmp_path / "a.bin", np.linspace(0, highest, 2000).astype("<u2").tobytes()))
    assert (f"no id above {highest}, so these are hardly GPT-2's" in capsys.readouterr().err) == is_told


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
    assert sorted(texts_in(again, "train") + texts_in(again, "val")) == sorted(TEXTS)


def test_training_takes_the_shards_tokenizer_and_refuses_another(text, tmp_path, monkeypatch, capsys):
    ours, other = (prepared(tmp_path, text, "--train-tokenizer", size, out=str(size)) for size in (300, 290))
    flags = toy_flags(out=tmp_path, depth=2, steps=4, repeat_data=True, checkpoint_at_end=True)[2:]  # no --vocab-size
    assert full_run([*flags, "--data", str(ours), "--run-id", "x"]) == 0
    checkpoint = read_checkpoint(find_checkpoint(tmp_path / "x"))
    assert (checkpoint["settings"]["vocab_size"], checkpoint["settings"]["document_start"]) == (300, 299)
    assert checkpoint["tokenizer"] == (ours / "tokenizer.json").read_text()

    for wrong, words in (
        (["--data", ours, "--tokenizer", other], "have different tokenizers"),
        (["--data", other, "--init-from", tmp_path / "x"], "have different tokenizers"),
        (["--data", prepared(tmp_path, text, out="gpt2"), "--init-from", tmp_path / "x"], "have different tokenizers"),
        (["--data", ours, "--vocab-size", 50257], "does not suit the data's tokenizer"),
    ):
        assert words in refusal(tg.main, monkeypatch, capsys, *flags, *wrong)


def test_training_keeps_gpt2s_ids_with_other_rules_as_its_own(text, gpt2_json, tmp_path):
    path = saved(tmp_path / "t.json", json.dumps(json.loads(gpt2_json) | {"normalizer": {"type": "Lowercase"}}))
    data = prepared(tmp_path, text, "--tokenizer", path)
    assert resolve({"data": str(data), "tokenizer": str(path)})[2] == (data / "tokenizer.json").read_text()
    with pytest.raises(tg.UsageError, match="have different tokenizers"):
        resolve({"data": str(data), "tokenizer": str(gpt2_file("tokenizer.json"))})


def test_bits_per_byte_go_by_the_recorded_bytes_or_are_left_out(tmp_path, capsys):
    def scored(*flags):
        capsys.readouterr()
        evaluate.run([str(tmp_path / "x"), "--json", *flags])
        return json.loads(capsys.readouterr().out)[0]

    val = saved(tmp_path / "b.txt", "the   river\n\nruns miles.")
    tokenizer = english_tokenizer("words", tmp_path / "t.json")
    data = prepared(
        tmp_path, saved(tmp_path / "a.jsonl", json_lines(notes(40))), "--val", val, "--tokenizer", tokenizer
    )
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=4, repeat_data=True)[2:]  # no --vocab-size
    assert full_run(flags) == 0
    for result, size in ((scored(), val.stat().st_size), (scored("--val-tokens", "2"), len("the   river"))):
        assert result["bits_per_byte"] == pytest.approx(result["val_loss"] * result["tokens"] / math.log(2) / size)
    (data / "val_000000.sizes").unlink()
    assert "bits_per_byte" not in scored()
