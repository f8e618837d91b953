"""compare.py on logs that are packed in logs.tar.xz."""

import gzip
import io
import lzma
import shutil
import tarfile
from pathlib import Path

import pytest
from experiment_support import compared, log_text, pack, put
from support import ROOT, refusal, run

from tools import compare
from tools.common import archive

LOG = log_text(3.25, seed=1).encode()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def record():
    put(Path("r/s/README.md"), "# A sweep")
    for variant, loss in (("a", 3.2), ("b", 3.3)):
        for seed in (1, 2):
            log = log_text(loss + seed / 100, seed=seed, source=f"import {variant}\n")
            put(Path(f"r/s/{variant}/seed{seed}.txt"), log)
            put(Path(f"r/s/{variant}/seed{seed}/metrics.jsonl"), f'{{"step": 1, "train_loss": {loss + seed}}}\n')
    return Path("r")


def tar_of(files, kind=tarfile.REGTYPE):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type = len(content), kind
            tar.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def losses(capsys, name):
    (group,) = compared(capsys, name)[0]["groups"]
    return [found["final_val_loss"] for found in group["runs"]]


@pytest.mark.parametrize("packed", ["r", "r/s"])
@pytest.mark.parametrize(
    "line",
    [
        "r/s/a r/s/b --json",
        "r/s/a/seed1.txt r/s/b/seed2 r/s/b/seed1/metrics.jsonl --best",
        "r/s/a r/s/b --diff",
        "r/s/b --extract out",
        "r/s/a r/s/b --metric train_loss --plot m.png",
    ],
)
def test_packing_changes_no_output(line, packed, record, capsys, monkeypatch):
    monkeypatch.setattr(compare, "plot_metrics", print)
    compare.run(line.split())
    before = capsys.readouterr()
    pack(Path(packed))
    shutil.rmtree("r/s/a")  # git keeps no empty folder
    assert {path.name for path in record.rglob("*.*")} == {"README.md", "logs.tar.xz"}
    compare.run(line.split())
    assert capsys.readouterr() == before


def test_the_archives_own_path_is_a_folder(capsys):
    files = {"1.txt": LOG, "more/2.txt.gz": gzip.compress(log_text(3.5).encode())}
    put(Path("r/logs.tar.xz"), lzma.compress(tar_of(files)))
    assert losses(capsys, "r") == losses(capsys, "r/logs.tar.xz") == [3.25]
    assert compared(capsys, "r")[1] == "skipped r/more: a folder; name it to read it\n"
    shutil.move("r/logs.tar.xz", "runs.tar.xz")
    assert losses(capsys, "runs.tar.xz/more") == [3.5]


def test_files_on_the_disk_join_the_packed_ones_and_come_first(record, capsys):
    pack(record)
    put(Path("r/s/a/seed2.txt"), log_text(3.5, seed=2))
    put(Path("r/s/a/seed3.txt.xz"), lzma.compress(log_text(3.6, seed=3).encode()))
    pack(record, check=False)  # must not replace the archive
    assert losses(capsys, "r/s/a") == [3.21, 3.5, 3.6]


def test_a_backup_of_the_logs_folder_is_left_alone(capsys):
    put(Path("logs.tar.xz"), lzma.compress(tar_of({"logs/old.txt": LOG})))
    put(Path("logs/new.txt"), log_text(3.5, seed=2))
    assert losses(capsys, "logs") == [3.5]


WHOLE = tar_of({"a/1.txt": LOG})
REFUSED = {
    "empty": (b"", "damaged or cut short"),
    "not xz": (b"version https://git-lfs", "damaged or cut short"),
    "no tar": (lzma.compress(LOG), "damaged or cut short"),
    "cut xz": (lzma.compress(WHOLE)[:-8], "damaged or cut short"),
    "cut tar": (lzma.compress(WHOLE[:600]), "damaged or cut short"),
    "large": (lzma.compress(WHOLE + bytes(50_000)), "more than the limit of 50,000 bytes"),
    "above": (lzma.compress(tar_of({"../1.txt": LOG})), "../1.txt is not a plain file inside it"),
    "link": (lzma.compress(tar_of({"a/1.txt": b""}, tarfile.SYMTYPE)), "a/1.txt is not a plain file inside it"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_archive_is_named(case, tmp_path, monkeypatch, capsys):
    content, words = REFUSED[case]
    monkeypatch.setattr(archive, "_LARGEST", 50_000)
    path = put(tmp_path / "r" / "logs.tar.xz", content)
    message = refusal(compare.main, monkeypatch, capsys, "r/a")
    assert message.startswith(f"error: cannot read {path}: ") and words in message


def test_a_record_gives_the_table_in_its_readme():
    folder = ROOT / "records" / "2027-01-01_little-data"
    printed = run("tools/compare.py", folder / "loop", "--markdown").stdout
    rows = (folder / "README.md").read_text("utf-8").splitlines()
    figures = next(row for row in rows if row.startswith("| loop | 5 |")).split(" | ")[1:3]
    assert " | ".join(figures) in printed
