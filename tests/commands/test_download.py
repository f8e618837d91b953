"""The FineWeb download, against a hub of our own on loopback."""

import errno
import hashlib
import json
import signal
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from support import ENV, command, refusal, write_shard

from data import cached_fineweb10B as download
from data.common import limits

NAMES = ["fineweb_val_000000.bin", "fineweb_train_000001.bin", "fineweb_train_000002.bin"]
WAITS = download._WAITS
FAULTS = {  # what each makes of a body
    "garbage": lambda body: bytes(len(body)),
    "altered": lambda body: body[:-2] + b"\7\0",  # still a valid shard
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    shards = {name: write_shard(tmp_path / name, range(i, 500)).read_bytes() for i, name in enumerate(NAMES)}

    class Hub(BaseHTTPRequestHandler):
        files = shards
        folder = tmp_path / "data" / "fineweb10B"
        gets = Counter()
        faults = {}  # for each name, those of its next downloads
        is_down = False
        stalled = threading.Event()
        test_is_over = threading.Event()

        def do_HEAD(self):
            name = self.path.removeprefix("/datasets/kjj0/fineweb10B-gpt2/resolve/main/")
            body = self.files.get(name, b"")
            status = 503 if self.is_down else 200 if name in self.files else 404
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
            fault = None
            if self.command == "GET" and status == 200:
                self.gets[name] += 1
                fault = self.faults[name].pop() if self.faults.get(name) else None
            if fault == "busy":
                status, body, headers = 503, b"", {"Content-Length": 0}
            self.send_response(status)
            for key, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
                self.send_header(key, value)
            self.end_headers()
            if fault == "stall":
                self.stalled.set()
                self.test_is_over.wait()
            elif self.command == "GET":
                self.wfile.write(FAULTS.get(fault, bytes)(body))

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        Hub.env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        # The client has read its variables by now.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(download, "_WAITS", [0] * len(WAITS))
        monkeypatch.chdir(tmp_path)
        yield Hub
        Hub.test_is_over.set()
        server.shutdown()


def contents(folder):
    """A staging folder, if one were left, would fail here."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_faults_are_retried_and_only_a_damaged_file_is_fetched_again(hub):
    hub.faults.update({NAMES[0]: ["busy"], NAMES[1]: ["garbage", "altered"]})
    download.run(["2"])
    assert [hub.gets[name] for name in NAMES] == [2, 3, 1]
    assert contents(hub.folder) == hub.files
    (hub.folder / NAMES[1]).write_bytes(FAULTS["altered"](hub.files[NAMES[1]]))
    (hub.folder / NAMES[2]).write_bytes(hub.files[NAMES[2]][:-10])
    download.run(["2"])
    assert [hub.gets[name] for name in NAMES] == [2, 4, 2]
    assert contents(hub.folder) == hub.files


def test_an_outage_of_a_minute_is_ridden_out(hub):
    attempts_in_a_minute = next(count for count in range(len(WAITS)) if sum(WAITS[:count]) > 60)
    hub.faults[NAMES[0]] = ["busy"] * attempts_in_a_minute
    download.run(["2"])
    assert contents(hub.folder) == hub.files


def test_a_shard_that_cannot_be_had_is_named(hub, monkeypatch, capsys):
    message = refusal(download.main, monkeypatch, capsys, 3)
    assert "cannot fetch fineweb_train_000003.bin" in message and "in 1 attempt" in message
    assert contents(hub.folder) == hub.files


@pytest.mark.parametrize(("fault", "words"), [("altered", "SHA-256"), ("garbage", "no whole shard"), ("busy", "503")])
def test_a_lasting_fault_is_named_and_its_file_is_not_kept(fault, words, hub, monkeypatch, capsys):
    hub.faults[NAMES[1]] = [fault] * 99
    message = refusal(download.main, monkeypatch, capsys, 1)
    assert NAMES[1] in message and words in message and "prepare.py" not in message
    assert NAMES[1] not in contents(hub.folder)


def test_shards_that_are_there_need_no_hub(hub, capsys):
    download.run(["1"])
    hub.is_down = True
    download.run(["1"])
    assert "checked by size only" in capsys.readouterr().err and hub.gets == dict.fromkeys(NAMES[:2], 1)


def test_a_full_disk_is_called_that(hub, monkeypatch, capsys):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(download, "hf_hub_download", full)
    assert refusal(download.main, monkeypatch, capsys, 1).endswith(".bin: the disk is full")


def test_another_tokenizers_folder_is_refused(hub, monkeypatch, capsys):
    hub.folder.mkdir(parents=True)
    record = {"tokenizer": "tokenizer.json", "vocab_size": 300, "document_start": 299}
    (hub.folder / "vocabulary.json").write_text(json.dumps(record))
    assert "another tokenizer" in refusal(download.main, monkeypatch, capsys, 1) and not hub.gets
    (hub.folder / "vocabulary.json").write_text("[" * 100_000)
    assert "vocabulary.json is damaged" in refusal(download.main, monkeypatch, capsys, 1) and not hub.gets


def test_a_file_larger_than_any_shard_is_not_fetched(hub, monkeypatch, capsys):
    monkeypatch.setattr(limits, "DOWNLOAD_BYTES", 1500)
    assert "larger than the limit of 1,500 bytes" in refusal(download.main, monkeypatch, capsys, 1) and not hub.gets


def test_ctrl_c_stops_the_real_command_and_leaves_nothing(hub):
    hub.faults.update({name: ["stall"] for name in NAMES})
    with subprocess.Popen(
        command("data/cached_fineweb10B.py", 1),
        env=ENV | hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "300"},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & leaves it ignored
    ) as child:
        try:
            assert hub.stalled.wait(120)
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=30)[1]
        finally:
            child.kill()
    assert child.returncode == 130 and b"Traceback" not in errors
    assert contents(hub.folder) == {}
