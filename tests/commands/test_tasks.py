"""The synthetic tasks, from their shards to the tables and the heat map."""

import json
import subprocess
from random import Random

import numpy as np
import pytest
import torch
from support import ENV, ROOT, refusal, run, toy_flags

import train_gpt as tg
from data import tasks
from looped_nanogpt.run.start import full_run
from tools import evaluate, score_sweep
from tools.inference import accuracy

POINTERS, PERMUTATIONS, INDUCTION, ADDITION = tasks.TASKS.values()


@pytest.mark.parametrize("hops", [1, 2, 5, 10])
def test_following_the_pointers_gives_the_answer(hops):
    roots_that_answer = set()
    for seed in range(100):
        tokens, answer_at, _ = POINTERS.instance(Random(seed), hops)
        assert min(tokens[:answer_at]) >= POINTERS.answers and max(tokens) < POINTERS.vocab_size
        at, taken = answer_at - 1, 0
        while tokens[at] >= POINTERS.first_pointer:
            at -= tokens[at] - POINTERS.first_pointer + 1
            taken += 1
        assert (taken, tokens[at] - POINTERS.first_root) == (hops, tokens[answer_at])
        roots_that_answer.add(at)
    assert roots_that_answer == {1, 2, 3}


def test_applying_the_permutations_gives_the_answer():
    for seed in range(100):
        (_, item, *steps, answer), answer_at, _ = PERMUTATIONS.instance(Random(seed), 1 + seed % 7)
        item -= PERMUTATIONS.first_item
        for token in steps:
            item = PERMUTATIONS.permutations[token - PERMUTATIONS.first_permutation][item]
        assert (item, len(steps), answer_at) == (answer, 1 + seed % 7, 2 + len(steps))


@pytest.mark.parametrize("hops", [1, 2, 7, 32])
def test_hopping_by_the_definition_gives_the_answer(hops):
    answers = set()
    for seed in range(40):
        (_, count, *letters, answer), answer_at, _ = INDUCTION.instance(Random(seed), hops)
        text = "".join("abcd"[token - INDUCTION.first_letter] for token in letters)
        at = len(text) - 1
        for _ in range(hops):
            at, before = text.rindex(text[at], 0, at) + 1, at
            assert at < before
        assert (text[at], count - INDUCTION.first_count + 1, answer_at) == ("abcd"[answer], hops, 2 + len(text))
        answers.add(answer)
    assert answers == {0, 1, 2, 3}


@pytest.mark.parametrize("numbers", [1, 2, 11, 32])
def test_adding_the_numbers_gives_the_answer(numbers):
    for seed in range(40):
        tokens, answer_at, length = ADDITION.instance(Random(seed), numbers)
        terms, _, total = "".join("01234567890123456789+="[token] for token in tokens[1:]).partition("=")
        assert [len(term) for term in terms.split("+")] == [3] * numbers
        assert sum(map(int, terms.split("+"))) == int(total) and len(total) == length == len(tokens) - answer_at
        assert min(tokens[:answer_at]) >= ADDITION.answers > max(tokens[answer_at:])


def test_a_sum_is_right_only_if_all_its_digits_are(tmp_path, monkeypatch):
    tasks.run(["addition", "--numbers", "2", "--tokens", "9000", "--out", str(tmp_path / "data")])
    flags = toy_flags(data=tmp_path / "data", out=tmp_path, run_id="x", depth=2, steps=4, preset="record88")
    assert full_run([*flags, *ADDITION.trainer_flags]) == 0
    trained = evaluate.Trained(evaluate.checkpoint_parser("").parse_args([str(tmp_path / "x")]))
    random = Random("score 0 2")
    sums = torch.tensor([ADDITION.instance(random, 2).tokens[-4:] for _ in range(100)])

    guesses = sums.clone()
    guesses[:, 0] = 0  # wrong whenever the sum reaches 1000
    monkeypatch.setattr(trained, "logits", lambda *_: torch.eye(128)[guesses.flatten()])
    expected = (sums[:, 0] == 0).sum().item() / 100
    assert accuracy.measure(trained, ADDITION, [2], [1], instances=100).scores == [[expected]] and 0.3 < expected < 0.7


def test_the_command_writes_shards_and_keeps_what_is_there(tmp_path, monkeypatch, capsys):
    done = run("data/tasks.py", "permutations", "--length", "2-3", "--tokens", 500, "--out", tmp_path)
    assert "--vocab-size 33 --loss-below 4" in done.stdout
    assert tasks.read_task(tmp_path) == (PERMUTATIONS, range(2, 4))
    tokens = tg.open_shard(tmp_path / "train_000000.bin")
    assert set(np.diff(np.flatnonzero(tokens == 32))) == {5, 6}
    assert "already holds shards" in refusal(tasks.main, monkeypatch, capsys, "pointers", "--out", tmp_path)
    assert "FIRST-LAST" in refusal(tasks.main, monkeypatch, capsys, "pointers", "--hops", "5-1", "--out", tmp_path)
    (tmp_path / "pretrained.bin").write_text("no shard")
    tasks.run(["pointers", "--tokens", "100", "--out", str(tmp_path), "--overwrite"])
    assert (tmp_path / "pretrained.bin").exists() and tasks.read_task(tmp_path)[0] is POINTERS


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    line = [ROOT / "run.sh", "loop-demo", "--out", out, "--instances", "5", "--", "--steps", "20"]
    done = subprocess.run(line, env=ENV | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return out, done.stdout


def test_the_demo_prints_and_draws_both_models(demo):
    out, printed = demo
    assert printed.count("passes / hops") == 2 and "\nunlooped, trained for" in printed and " 50*" in printed
    assert (out / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert "\n  loop_moves:" in (out / "looped.txt").read_text()


def test_evaluate_gives_accuracy_as_a_table_json_and_a_heat_map(demo, tmp_path, capsys):
    flags = [str(demo[0] / "looped"), "--loop-passes", "1", "9", "--difficulties", "4-6", "--instances", "20"]
    evaluate.run([*flags, "--heat-map", str(tmp_path / "map.svg")])
    assert "passes / hops  4     5     6*" in capsys.readouterr().out and (tmp_path / "map.svg").exists()
    evaluate.run([*flags, "--json", "--loop-until", "0.01"])
    one, nine = json.loads(capsys.readouterr().out)
    assert one["passes_used"] == 1 and 2 <= nine["passes_used"] < 9
    assert nine["task"]["difficulties"] == [4, 5, 6] and len(nine["task"]["accuracy"]) == 3


def test_accuracy_counts_the_right_answers(demo, monkeypatch):
    """A model that always names the first root is right when, and only when, that is the answer."""
    trained = evaluate.Trained(evaluate.checkpoint_parser("").parse_args([str(demo[0] / "looped")]))

    def first_root(batch, plan, tables, wanted):
        tokens = batch.tokens.distinct[batch.tokens.inverse]
        return tokens[torch.arange(len(tokens)) - batch.position + 1] - POINTERS.first_root

    monkeypatch.setattr(trained, "states", first_root)
    monkeypatch.setattr(trained.model, "logits", lambda guesses: torch.eye(128)[guesses])
    random = Random("score 0 3")
    drawn = [POINTERS.instance(random, 3) for _ in range(300)]
    expected = np.mean([tokens[at] == tokens[1] - POINTERS.first_root for tokens, at, _ in drawn])
    assert accuracy.measure(trained, POINTERS, [3], [1], instances=300).scores == [[expected]]
    assert 0.25 < expected < 0.42


def test_a_sweep_is_scored_on_its_task(demo, tmp_path, capsys):
    for variant, name in (("a", "looped"), ("b", "unlooped")):
        (tmp_path / variant).mkdir()
        for seed in ("seed1", "seed2"):
            (tmp_path / variant / seed).symlink_to(demo[0] / name)
            (tmp_path / variant / f"{seed}.txt").symlink_to(demo[0] / f"{name}.txt")
    flags = [str(tmp_path), "--base", "a", "--longer", "6", "--loop-passes", "2", "--markdown"]
    score_sweep.run(flags)
    table = capsys.readouterr().out
    assert "| b | 2 |" in table and "no difference" in table
    for link in list(tmp_path.glob("*/seed?")):
        link.unlink()
    score_sweep.run(flags)
    assert capsys.readouterr().out == table
