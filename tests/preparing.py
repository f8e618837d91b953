"""What the tests of data/prepare.py share."""

import json
import re
import shlex

import numpy as np
from support import ROOT
from tokenizers import Tokenizer

import train_gpt as tg
from data import prepare
from data.reading.documents import Reader

TEXTS = [f"Document {i}, naïve 日本語.\n\nIt holds <|endoftext|> and\u2028{'word ' * (i % 7)}more." for i in range(60)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def tokens_in(folder, kind):
    return np.concatenate([tg.open_shard(path) for path in sorted(folder.glob(f"{kind}_*.bin"))]).tolist()


def record_of(folder):
    return json.loads((folder / "vocabulary.json").read_text())


def texts_in(folder, kind):
    """The documents, with nothing but what the folder says of itself."""
    record = record_of(folder)
    is_gpt2 = record["tokenizer"] == "gpt2"
    tokenizer = tg.load_tokenizer() if is_gpt2 else Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = np.array(tokens_in(folder, kind))
    documents = np.split(tokens, np.flatnonzero(tokens == record["document_start"]))[1:]
    return [tokenizer.decode(document[1:].tolist()) for document in documents]


def documents_in(path, **options):
    return list(Reader(**options).read_all([path], [path]))


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def notes(count, name="Note"):
    return [f"{name} {i}: the river runs {i * i} miles." for i in range(count)]


def prepared(tmp_path, *args, out="out"):
    prepare.run([*map(str, args), "--out", str(tmp_path / out)])
    return tmp_path / out


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def documented_commands(page, title):
    """The arguments of each data/prepare.py command in one section of the manual."""
    section = (ROOT / "docs" / page).read_text("utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]
    return [shlex.split(line) for line in re.findall(r"^    python data/prepare.py (.*)", section, re.MULTILINE)]
