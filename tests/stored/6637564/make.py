"""Writes a release's stored files, and the figures that it gave:  python make.py CHECKOUT_OF_THE_RELEASE OUT

It is written for the flags of 6637564. The text is that release's own manual.
"""

import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM

RELEASE, OUT = (Path(name).resolve() for name in sys.argv[1:])
TOY = (
    "--device cpu --no-compile --repeat-data --heads 2 --head-dim 8 --sign-rows 16 "
    "--step-tokens 256 --window-unit 2 --val-tokens 1000 --val-micro-tokens 256"
)
RECIPES = {
    "default": "--ngram-rows 200 --candidates 64 96 160 --expert-dim 2 --mlp-dim 8 --mix-groups 2",
    "record88": "--preset record88 --bigram-rows 61 --bigram-dim 8 --mlp-dim 8",
}
MIDDLE, END = 7, 12  # the steps of the checkpoints
WIDE_VOCABULARY = 66000


def python(script, line):
    command = [sys.executable, RELEASE / script, *line.split()]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def losses(printed):
    return [float(loss) for loss in re.findall(r"val_loss:([\d.]+)", printed)]


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def pack(name, *patterns):
    with tarfile.open(OUT / f"{name}.tar.xz", "w:xz") as archive:
        for pattern in patterns:
            for path in sorted(folder.glob(pattern)):
                archive.add(path, path.relative_to(folder), filter=without_owner)


def shards():
    pages = sorted(RELEASE.glob("docs/[cdm]*.md"))
    paragraphs = [text for page in pages for text in page.read_text().split("\n\n")]
    (folder / "docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    python("data/prepare.py", "docs.jsonl --train-tokenizer 300 --val-share 0.1 --out data")


def checkpoint(run, when, step):
    path = f"runs/{run}/step_{step:06}.pt"
    (scored,) = json.loads(python("tools/evaluate.py", f"{path} --json"))
    pack(f"{run}_{when}", path)
    return dict(path=path, scored=scored)


def training(run):
    flags = f"{TOY} {RECIPES[run]} --data data --steps {END} --out runs --run-id {run}"
    printed = python("train_gpt.py", f"{flags} --checkpoint-every {MIDDLE} --metrics-every 2")
    middle = checkpoint(run, "middle", MIDDLE)
    final = checkpoint(run, "final", END)
    return dict(final_loss=losses(printed)[-1], middle=middle, final=final)


def export():
    """The logits of every 20th id, at the last two of some validation tokens."""
    python("tools/export.py", "runs/default --out exported")
    model = AutoModelForCausalLM.from_pretrained(folder / "exported", trust_remote_code=True)
    tokens = np.fromfile(folder / "data/val_000000.bin", "<u2", count=24, offset=1024).tolist()
    logits = model(torch.tensor([tokens])).logits[0, -2:, ::20]
    return dict(tokens=tokens, logits=logits.tolist())


def sweep():
    common = f"{TOY} {RECIPES['default']} --data data --steps 4"
    line = f"--seeds 2 --variant a= --variant b=--muon-lr=0.01 --out sweep -- {common}"
    python("tools/sweep.py", line)
    logs = sorted(folder.glob("sweep/*/seed*.txt"))
    ends = {log.parent.name: losses(log.read_text())[-1] for log in logs}
    return dict(line=line, final_losses=ends)


def wide_shards():
    """Of a tokenizer whose words have the last ids. Only the shards are kept."""
    words = [str(number) for number in range(WIDE_VOCABULARY - 1)] + ["<|endoftext|>"]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[-1:])
    tokenizer.save(str(folder / "wide.json"))
    text = " ".join(words[65530:65540])
    (folder / "wide.jsonl").write_text((json.dumps({"text": text}) + "\n") * 30)
    (folder / "wide_val.txt").write_text(" ".join(words[65533:65538]))
    python("data/prepare.py", "wide.jsonl --val wide_val.txt --tokenizer wide.json --out wide")
    for path in folder.glob("wide/*.json"):
        path.unlink()
    line = f"{TOY} {RECIPES['record88']} --data wide --vocab-size {WIDE_VOCABULARY} --steps 4 --no-checkpoint-at-end"
    return dict(line=line, final_loss=losses(python("train_gpt.py", line))[-1])


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    shards()
    figures = dict(wide=wide_shards())
    figures |= {run: training(run) for run in RECIPES}
    figures |= dict(export=export(), sweep=sweep())
    pack("others", "data", "wide/*.bin", "runs/*.txt", "runs/*/metrics.jsonl", "exported", "sweep")
    (OUT / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
