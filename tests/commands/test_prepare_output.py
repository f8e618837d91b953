"""What data/prepare.py does to its --out folder: nothing of the user's is lost, and nothing is left behind."""

import json
import os
import signal
import threading

import pytest
from preparing import LINES, prepared, saved
from support import refusal, write_shard

from data import prepare
from data.common.output import staging_folder
from data.common.shards import ShardWriter

RESULT = ["train_000000.bin", "val_000000.bin", "vocabulary.json"]


@pytest.fixture
def text(tmp_path):
    return saved(tmp_path / "a.jsonl", LINES)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["pretrained_model.bin", "train.bin", "vocabulary.json", "tokenizer.json"])
def test_overwrite_keeps_a_file_that_is_not_ours(name, text, tmp_path, monkeypatch, capsys):
    theirs = saved(tmp_path / "out" / name, json.dumps({"theirs": 1}))
    flags = "--out", theirs.parent, "--overwrite", "--train-tokenizer", 300
    assert f"{theirs} is not" in refusal(prepare.main, monkeypatch, capsys, text, *flags)
    assert names_in(theirs.parent) == [name] and json.loads(theirs.read_text()) == {"theirs": 1}


def test_overwrite_replaces_shards_of_any_name_and_nothing_else(text, tmp_path):
    out = saved(tmp_path / "out" / "tokenizer.json", "theirs").parent
    saved(out / "weights.bin", "theirs")
    write_shard(out / "fineweb_train_000001.bin", range(9))
    prepared(tmp_path, text, "--overwrite")
    assert names_in(out) == sorted([*RESULT, "tokenizer.json", "weights.bin"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_shards_and_no_staging_folder(number, text, tmp_path, monkeypatch):
    out = prepared(tmp_path, text)
    before = signal.signal(number, lambda *_: pytest.fail("the command did not take the signal"))
    monkeypatch.setattr(ShardWriter, "close", lambda self: signal.raise_signal(number))
    try:
        with pytest.raises(SystemExit) as stop:
            prepared(tmp_path, text, "--overwrite")
    finally:
        signal.signal(number, before)
    assert stop.value.code == 128 + number and names_in(out) == RESULT


def test_a_killed_commands_staging_folder_is_removed_but_a_live_one_is_waited_for(text, tmp_path):
    out = saved(tmp_path / "out" / ".partial-abcd1234" / "train_000000.bin", "left").parents[1]
    with staging_folder(out) as live:
        assert names_in(out) == [live.name]
        second = threading.Thread(target=prepared, args=(tmp_path, text))
        second.start()
        second.join(0.5)
        assert second.is_alive() and names_in(out) == [live.name]
    second.join()
    assert names_in(out) == RESULT


def test_a_full_disk_is_called_that(text, tmp_path, monkeypatch, capsys):
    def writer_to_full_disk(folder, kind, *sizes):
        (folder / f"{kind}_000000.bin").symlink_to("/dev/full")
        return ShardWriter(folder, kind, *sizes)

    if not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    monkeypatch.setattr(prepare, "ShardWriter", writer_to_full_disk)
    message = refusal(prepare.main, monkeypatch, capsys, text, "--out", tmp_path / "out")
    assert message == f"error: cannot write {tmp_path}/out/train_000000.bin: the disk is full"
    assert names_in(tmp_path / "out") == []


def test_an_out_that_is_no_folder(text, tmp_path, monkeypatch, capsys):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    for out in (text, tmp_path / "scratch"):
        assert f"--out {out} is not a folder" in refusal(prepare.main, monkeypatch, capsys, text, "--out", out)
