"""A data set on the hub as an input, against a hub of our own on loopback."""

import gzip
import io
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow.parquet
import pytest
from huggingface_hub import constants
from preparing import documented_commands, json_lines, notes, prepared, saved, texts_in, tokens_in
from support import refusal

import train_gpt as tg
from data import prepare
from data.common import limits

SET = "hf://datasets/us/notes"
COMMIT = "c" * 40
BLOCK = 1 << 16
PAGE = 3  # entries of a listing


def parquet(texts):
    sink = io.BytesIO()
    table = pyarrow.table({"text": texts})
    pyarrow.parquet.write_table(table, sink, row_group_size=500, compression="none")
    return sink.getvalue()


PACKED = {
    "jsonl": lambda texts: json_lines(texts).encode(),
    "jsonl.gz": lambda texts: gzip.compress(json_lines(texts).encode(), 0),
    "parquet": parquet,
}


class Hub(BaseHTTPRequestHandler):
    """The fixture gives each test its own `files`, `card`, `sent`, `faults` and `outages`."""

    card = None
    outages = ()  # each is a part of a URL, and the status to answer it with once

    def log_message(self, *args):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def entries(self, wanted):
        return [
            {"type": "file", "path": name, "size": len(body), "oid": "0"}
            for name, body in reversed(self.files.items())
            if wanted(name)
        ]

    def send_range(self, name):
        fault = self.faults.pop() if self.faults else None
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = self.files[name] if fault == "whole" else self.files[name][first : last + 1]
        self.sent[name] += len(body)
        if fault == "busy":
            return self.answer(503)
        return self.answer(206, body[:-1] if fault == "cut" else body, Content_Length=len(body))

    def send_page(self, entries):
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<{constants.ENDPOINT}{url.path}?cursor={start + PAGE}>; rel="next"'
        more = {"Link": link} if start + PAGE < len(entries) else {}
        return self.answer(200, entries[start : start + PAGE], **more)

    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if self.outages and self.outages[-1][0] in self.path:
            return self.answer(self.outages.pop()[1])
        path = unquote(urlsplit(self.path).path)
        if path.startswith("/storage/"):
            return self.send_range(path.removeprefix("/storage/"))
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/?([^/]*)/?(.*)", path)
        if not found or found[1] == "us/missing":
            return self.answer(404, X_Error_Code="RepoNotFound")
        repository, call, rest = found.groups()
        if call in ("", "revision"):
            is_known = rest in ("", "v1", "refs/convert/parquet", COMMIT)
            info = {"id": repository, "sha": COMMIT}
            if "expand=cardData" in self.path:
                info["cardData"] = self.card
            return self.answer(200, info) if is_known else self.answer(404, X_Error_Code="RevisionNotFound")
        commit, _, name = rest.partition("/")
        if commit != COMMIT:
            return self.answer(400)
        if call == "paths-info":
            return self.answer(200, self.entries(form["paths"].__contains__))
        if call == "tree":
            below = self.entries(lambda file: not name or file.startswith(name + "/"))
            return self.send_page(below) if below else self.answer(404, X_Error_Code="EntryNotFound")
        if repository == "us/gated" and self.headers["Authorization"] != "Bearer hf_ours":
            return self.answer(401, X_Error_Code="GatedRepo")
        return self.answer(302, Location="/storage/" + self.path.partition(COMMIT + "/")[2])

    do_POST = do_GET


@pytest.fixture
def hub(monkeypatch):
    tg.load_tokenizer(None)  # now, since our hub has none
    handler = type("OneHub", (Hub,), {"files": {}, "sent": Counter(), "faults": [], "card": {}, "outages": []})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_another")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        monkeypatch.setattr("data.reading.hub.BLOCK_BYTES", BLOCK)
        monkeypatch.setattr("data.reading.hub._first_answer", {})
        yield handler
        server.shutdown()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("ending", PACKED)
def test_a_data_set_gives_what_its_folder_does(ending, hub, tmp_path, capsys):
    train, val, test = notes(100), notes(5, "Validation"), notes(5, "Test")
    splits = {"train-0": [test[0], *train[:50]], "train-1": [*train[50:], val[0]], "validation-0": val, "test-0": test}
    hub.files.update({f"my data/{name}.{ending}": PACKED[ending](texts) for name, texts in splits.items()})
    hub.files.update({"README.md": b"# Notes", ".hidden/a.txt": b"Hidden.", "load.py": b"pass"})
    out = prepared(tmp_path, SET)
    assert (texts_in(out, "train"), texts_in(out, "val")) == (train, val)
    assert f"{SET}: 4 file(s), 0.0 MB, at revision {COMMIT}" in capsys.readouterr().err
    for name, body in hub.files.items():
        saved(tmp_path / "folder" / name, body)
    assert contents(prepared(tmp_path, tmp_path / "folder", out="local")) == contents(out)


@pytest.mark.parametrize(
    ("tail", "wanted"),
    [
        ("/", "de en1 en2"),
        ("@v1/en", "en1 en2"),
        ("@refs/convert/parquet/en/", "en1 en2"),
        (f"@{COMMIT}/en/1.txt", "en1"),
        ("/*/1.txt", "de en1"),
        ("/**/2.*", "en2"),
    ],
)
def test_addresses(tail, wanted, hub, tmp_path):
    hub.files.update({"de/1.txt": b"de", "en/1.txt": b"en1", "en/more/2.txt": b"en2", "val.txt": b"Held out."})
    hub.files["README.md"] = b"# Notes"
    out = prepared(tmp_path, SET + tail, "--val", SET + "/val.txt")
    assert (texts_in(out, "train"), texts_in(out, "val")) == (wanted.split(), ["Held out."])


@pytest.mark.parametrize("ending", PACKED)
def test_a_limit_fetches_only_what_it_needs(ending, hub, tmp_path):
    body = PACKED[ending](notes(30_000))
    hub.files.update({f"a.{ending}": body, f"b.{ending}": body})
    out = prepared(tmp_path, SET, "--max-tokens", 10_000)
    assert len(tokens_in(out, "train")) == 10_000
    assert list(hub.sent) == [f"a.{ending}"] and hub.sent[f"a.{ending}"] <= 5 * BLOCK < len(body) / 3


def test_a_mix_with_text_of_ones_own(hub, tmp_path, monkeypatch, capsys):
    hub.files["a.jsonl"] = PACKED["jsonl"](notes(30_000))
    flags = SET, saved(tmp_path / "mine.jsonl", json_lines(notes(100, "Mine"))), "--max-tokens", 12_000
    assert "needs --weights" in refusal(prepare.main, monkeypatch, capsys, *flags, "--out", tmp_path) and not hub.sent
    prepared(tmp_path, *flags, "--weights", 3, 1)
    assert f"{SET}: 9000 training tokens (75.0%), under 1 epoch" in capsys.readouterr().err
    assert hub.sent["a.jsonl"] <= 2 * BLOCK


def test_shards_keep_their_record(hub, tmp_path, monkeypatch, capsys):
    first = prepared(tmp_path, saved(tmp_path / "a.jsonl", json_lines(notes(50))), "--train-tokenizer", 280, out="a")
    hub.files.update(contents(first))
    assert "another tokenizer" in refusal(prepare.main, monkeypatch, capsys, SET, "--out", tmp_path / "out")
    out = prepared(tmp_path, SET, "--tokenizer", first)
    assert all(tokens_in(out, kind) == tokens_in(first, kind) for kind in ("train", "val"))


def test_the_manuals_example(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.files.update({"sample/10BT/000_00000.parquet": parquet(notes(50)), "data/a.parquet": b"never read"})
    (arguments,) = documented_commands("data.md", "A data set on the hub")
    prepare.run(arguments)
    out = tmp_path / arguments[-1]
    assert sorted(texts_in(out, "train") + texts_in(out, "val")) == sorted(notes(50))


def test_passing_faults_are_ridden_out_and_a_token_opens_a_gate(hub, tmp_path, monkeypatch):
    hub.files["a.jsonl"] = PACKED["jsonl"](notes(50))
    hub.faults.extend(["busy", "cut"])
    monkeypatch.setenv("HF_TOKEN", "hf_ours")
    out = prepared(tmp_path, "hf://datasets/us/gated")
    assert sorted(texts_in(out, "train") + texts_in(out, "val")) == sorted(notes(50)) and not hub.faults


@pytest.mark.parametrize("status", [429, 502, 520])
@pytest.mark.parametrize("call", ["notes?expand", "/paths-info/", "/tree/", "cursor", "/resolve/"])
def test_every_call_is_tried_again_for_a_minute_and_a_half(call, status, hub, tmp_path, monkeypatch, capsys):
    texts = list("abcde")
    hub.files.update({f"data/{text}.txt": text.encode() for text in texts})
    flags = f"{SET}/data", "--val", saved(tmp_path / "val.txt", "Held out.")
    hub.outages.extend([(call, status)] * 5)
    assert texts_in(prepared(tmp_path, *flags), "train") == texts and not hub.outages

    hub.outages.extend([(call, status)] * 14)  # waits of 1, 2, 4 and then 8 s
    assert texts_in(prepared(tmp_path, *flags, "--overwrite"), "train") == texts and not hub.outages

    hub.outages.extend([(call, status)] * 15)
    message = refusal(prepare.main, monkeypatch, capsys, *flags, "--out", tmp_path / "again")
    assert message.startswith(f"error: cannot fetch {SET}/data") and str(status) in message


def test_an_outage_is_waited_out_for_as_long_as_the_work_has_taken(hub, tmp_path, monkeypatch):
    hub.files["a.txt"] = b"a"
    monkeypatch.setattr("data.reading.hub._first_answer", {constants.ENDPOINT: time.monotonic() - 800})
    hub.outages.extend([("tree", 502)] * 100)
    assert texts_read(tmp_path, SET) == "a" and not hub.outages


def add_named_texts(hub, names):
    """Each file's text is its name."""
    hub.files.update({f"{name}.txt": name.encode() for name in names.split()})


def texts_read(tmp_path, address):
    out = prepared(tmp_path, address, "--ignore-splits", "--val", saved(tmp_path / "val.txt", "Held out."))
    return " ".join(texts_in(out, "train"))


CONFIGURATIONS = [
    {"config_name": "small", "data_files": "sample/small/*"},
    {"config_name": "large", "data_dir": "sample/large"},
    {"config_name": "2013", "data_files": ["data/2013/*.txt"]},
    {"config_name": "all", "data_files": [{"split": "train", "path": "data/*/*"}]},
]


@pytest.mark.parametrize(
    ("default", "tail", "wanted"),
    [
        ({"default": True}, "", "data/2013/a data/2014/a"),
        ({"config_name": "default"}, "", "data/2013/a data/2014/a"),
        ({"default": True}, ":small", "sample/small/a"),
        ({}, ":large@v1", "sample/large/a sample/large/b"),
        ({}, ":all/data/2014", "data/2014/a"),
        ({}, "/data", "data/2013/a data/2014/a"),
        ({}, "/sample/large", "sample/large/a sample/large/b"),
        ({}, "/sample/*", "sample/large/a sample/large/b sample/small/a"),
    ],
)
def test_one_configuration_of_the_card_is_read(default, tail, wanted, hub, tmp_path):
    add_named_texts(hub, "data/2013/a data/2014/a sample/small/a sample/large/a sample/large/b")
    hub.card["configs"] = [*CONFIGURATIONS[:-1], CONFIGURATIONS[-1] | default]
    assert texts_read(tmp_path, SET + tail) == wanted


def test_files_outside_the_only_configuration_are_left_out(hub, tmp_path, capsys):
    add_named_texts(hub, "data/2013/a raw/a")
    hub.card["configs"] = CONFIGURATIONS[2:3]
    assert texts_read(tmp_path, SET) == "data/2013/a"
    assert "reading the configuration 2013, which has 1 of its 2 files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("card", "tail", "names", "listed", "first"),
    [
        (CONFIGURATIONS, "", "sample/small/a data/2014/a", "small, all", "sample/small/a"),
        (CONFIGURATIONS, "/sample", "sample/small/a sample/large/a", "small, large", "sample/small/a"),
        ([], "", "raw/test raw/train v1/test v1/train", "raw, v1", "raw/test raw/train"),
        ([], "@refs/convert/parquet", "de/train/0 en/train/0", "de, en", "de/train/0"),
    ],
)
def test_with_no_default_the_refusal_shows_how_to_choose(
    card, tail, names, listed, first, hub, tmp_path, monkeypatch, capsys
):
    add_named_texts(hub, names)
    hub.card["configs"] = card
    message = refusal(prepare.main, monkeypatch, capsys, SET + tail, "--out", tmp_path / "out")
    assert f"has 2 configurations and no default: {listed};" in message and not hub.sent
    one, every = re.findall(r"hf://[^\s',]+", message)[1:]
    assert texts_read(tmp_path / "one", one) == first
    assert texts_read(tmp_path / "every", every).split() == sorted(names.split())
    assert f"there are {listed}" in refusal(prepare.main, monkeypatch, capsys, f"{SET}:no{tail}", "--out", tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "CC-MAIN-2013/train-0 CC-MAIN-2014/train-0",
        "data/CC-MAIN-2013/test data/CC-MAIN-2013/train data/CC-MAIN-2014/test data/CC-MAIN-2014/train",
        "test/a train/a",
    ],
)
def test_mere_folders_are_not_configurations(names, hub, tmp_path):
    add_named_texts(hub, names)
    assert texts_read(tmp_path, SET) == names


@pytest.mark.parametrize("ending", ["jsonl.gz", "parquet"])
@pytest.mark.parametrize(("fault", "words"), [("busy", "503"), ("whole", "bytes for a range of")])
def test_a_lasting_fault_is_named_and_leaves_nothing(fault, words, ending, hub, tmp_path, monkeypatch, capsys):
    hub.files[f"a.{ending}"] = PACKED[ending](notes(5000))
    hub.faults.extend([fault] * 99 + [None])
    message = refusal(prepare.main, monkeypatch, capsys, SET, "--out", tmp_path / "out")
    assert message.startswith(f"error: cannot fetch {SET}/a.{ending}: ") and words in message
    assert not contents(tmp_path / "out")


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://us/notes", "is written hf://datasets/OWNER/NAME"),
        ("hf://datasets/notes", "is written hf://datasets/OWNER/NAME"),
        ("hf://datasets/us/missing", "no such data set"),
        ("hf://datasets/us/gated", "is gated"),
        (f"{SET}@v2", "no such revision"),
        (f"{SET}/nothing", "no such file or folder"),
        (f"{SET}/*.csv", "stands for no file"),
        (f"{SET}/images", "no file that ends in"),
        (f"{SET}/many", "more than the limit of 4 files"),
        (f"{SET}/a.jsonl", f"{SET}/a.jsonl, line 1: no field 'text'"),
    ],
)
def test_what_is_refused(address, words, hub, tmp_path, monkeypatch, capsys):
    hub.files.update({"a.jsonl": b'{"body": "a"}', "images/a.png": b"png"})
    if address.endswith("many"):
        hub.files.update({f"many/{i}.txt": b"a" for i in range(5)})
    monkeypatch.setattr(limits, "FILES", 4)
    assert words in refusal(prepare.main, monkeypatch, capsys, address, "--out", tmp_path / "out")
