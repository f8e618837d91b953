"""The FineWeb download, against a hub of our own on loopback."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import run, write_shard

NAMES = ["fineweb_val_000000.bin", "fineweb_train_000001.bin", "fineweb_train_000002.bin"]


@pytest.fixture
def hub(tmp_path):
    shards = {name: write_shard(tmp_path / name, range(i, 500)).read_bytes() for i, name in enumerate(NAMES)}

    class Hub(BaseHTTPRequestHandler):
        files, gets, faults = shards, Counter(), {}

        def do_HEAD(self):
            name = self.path.removeprefix("/datasets/kjj0/fineweb10B-gpt2/resolve/main/")
            body, status = self.files.get(name, b""), 200 if name in self.files else 404
            if self.command == "GET" and status == 200:
                self.gets[name] += 1
                fault = self.faults.pop(name, None)
                body, status = bytes(len(body)) if fault == "garbage" else body, 503 if fault == "busy" else 200
            self.send_response(status)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{len(body)}"', "Content-Length": len(body)}
            for key, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        (tmp_path / "work").mkdir()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        Hub.fetch = lambda count, status=0: run(
            "data/cached_fineweb10B.py", count, env=env, cwd=tmp_path / "work", status=status
        )
        Hub.folder = tmp_path / "work" / "data" / "fineweb10B"
        yield Hub
        server.shutdown()


def test_faults_are_retried_and_only_a_damaged_file_is_fetched_again(hub):
    hub.faults.update({NAMES[0]: "busy", NAMES[1]: "garbage"})
    hub.fetch(2)
    assert [hub.gets[name] for name in NAMES] == [2, 2, 1]
    (hub.folder / NAMES[2]).write_bytes(hub.files[NAMES[2]][:-10])
    hub.fetch(2)
    assert [hub.gets[name] for name in NAMES] == [2, 2, 2]
    assert {path.name: path.read_bytes() for path in hub.folder.glob("*.bin")} == hub.files


def test_a_shard_that_cannot_be_had_is_named(hub):
    errors = hub.fetch(3, status=1).stderr
    assert "Traceback" not in errors and "error: cannot fetch fineweb_train_000003.bin" in errors.splitlines()[-1]
    assert len(list(hub.folder.glob("*.bin"))) == 3
