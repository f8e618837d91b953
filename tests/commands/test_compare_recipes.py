"""compare.py on logs that hold their recipe."""

import json
from pathlib import Path

import pytest
from experiment_support import compared, log_text, put
from support import ROOT, config_of

import train_gpt as tg
from tools import compare
from tools.runs.logs import read_log

OLD_LOGS = ROOT / "tests" / "stored" / "d7d8e98_sweep_variant"  # of tiny record 88, when logs held no recipe
CELL = "--set stages.1.lr=1.6"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logs_of(*lines):
    """logs/0.txt and so on: a log for each command line."""
    for seed, line in enumerate(lines):
        settings = tg.config_data(config_of(f"{line} --seed {seed}"))
        put(Path("logs", f"{seed}.txt"), log_text(3 + seed / 10, **settings))
    return "logs"


def mixed(capsys, folder):
    """The settings that compare.py warns of, each with its values."""
    found = [text for text in compared(capsys, folder)[0]["warnings"] if "different settings" in text]
    return [part for text in found for part in text.partition(" (")[2].rpartition("); ")[0].split("; ")]


def diff_of(capsys):
    compare.run(["logs/0.txt", "logs/1.txt", "--diff"])
    return [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]


def test_a_cell_that_differs_is_named(capsys):
    logs_of("", CELL)
    assert mixed(capsys, "logs") == ["recipe.stages.1.lr 1.52 or 1.6"]
    assert diff_of(capsys) == ["seed: 0 -> 1", "recipe.stages.1.lr: 1.52 -> 1.6"]
    names = [group["name"] for group in compared(capsys, "logs")[0]["groups"]]
    assert names == ["logs recipe.stages.1.lr=1.52", "logs recipe.stages.1.lr=1.6"]


def test_how_a_cell_was_set_does_not_matter(capsys):
    assert mixed(capsys, logs_of("", "--lr-mul head=5.0", "--set groups.head.lr_mul=5 stages.1.lr=1.52")) == []


def test_an_added_row_is_noticed(capsys):
    row = json.dumps({"row_factors": [3, 5, 7], "sign_factors": [1, 3, 5]})
    assert mixed(capsys, logs_of("", f"--set 'hashes.2={row}'")) == ["recipe.hashes.rows 2 or 3"]


def test_two_recipes_differ_by_their_name_and_not_by_their_cells(capsys):
    def of_the_recipe(lines):
        return [line for line in lines if line.startswith("recipe")]

    logs_of("--preset record88", "--preset record92")
    assert of_the_recipe(mixed(capsys, "logs")) == ["recipe.name record88 or record92"]
    assert of_the_recipe(diff_of(capsys)) == ["recipe.name: record88 -> record92"]
    logs_of("--preset record88", "--preset record92", f"--preset record92 {CELL}")
    assert of_the_recipe(mixed(capsys, "logs")) == [
        "recipe.name record88 or record92",
        "recipe.stages.1.lr 1.52 or 1.6",
    ]


def test_old_and_new_logs_of_the_same_settings_are_one_experiment(capsys):
    logs_of("--preset tiny --preset record88")
    put(Path("logs/1.txt"), log_text(3.4, **read_log(OLD_LOGS / "seed1.txt")[0].settings))
    assert mixed(capsys, "logs") == []
    assert not [line for line in diff_of(capsys) if line.startswith("recipe.stages")]

    # Later logs named their recipe, but did not hold it yet.
    settings = read_log(OLD_LOGS / "seed2.txt")[0].settings
    put(Path("logs/2.txt"), log_text(3.5, **settings | {"recipe": "record88"}))
    assert mixed(capsys, "logs") == []
    put(Path("logs/2.txt"), log_text(3.5, **settings | {"recipe": "record92", "step_tokens": 2048}))
    assert sorted(mixed(capsys, "logs")) == ["recipe.name record88 or record92", "step_tokens 1024 or 2048"]
