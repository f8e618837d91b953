"""What the tests of data/prepare.py share."""

import json
import re
import shlex

import numpy as np
from support import ROOT

import train_gpt as tg
from data import prepare

TEXTS = [f"Document {i}, naïve 日本語.\n\nIt holds <|endoftext|> and\u2028{'word ' * (i % 7)}more." for i in range(60)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def tokens_in(folder, kind):
    return np.concatenate([tg.open_shard(path) for path in sorted(folder.glob(f"{kind}_*.bin"))]).tolist()


def texts_in(folder, kind):
    tokens = np.array(tokens_in(folder, kind))
    return [tg.load_tokenizer().decode(d[1:].tolist()) for d in np.split(tokens, np.flatnonzero(tokens == 50256))[1:]]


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
