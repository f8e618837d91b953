"""Writes a release's stored files, and the figures that it gave:  python make.py CHECKOUT_OF_THE_RELEASE OUT

It is written for the flags of 7286e40. The text is that release's own manual.
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE, OUT = (Path(name).resolve() for name in sys.argv[1:])
TOY = (
    "--device cpu --no-compile --data data --repeat-data --out runs --heads 2 --head-dim 8 --sign-rows 16 --depth 5 "
    "--steps 12 --step-tokens 256 --window-unit 2 --val-tokens 1000 --val-micro-tokens 256"
)
SAMPLED = "--ngram-rows 500 --candidates 64 96 160"
RUNS = {  # the flags, and the step of the checkpoint that is kept
    "looped": (f"{TOY} --bigram-rows 251 --bigram-dim 8 --lr-mul up=2", 5),
    "record88": (f"{TOY} --preset record88 --bigram-rows 251 --bigram-dim 8", 12),
    "record92": (f"{TOY} --preset record92 {SAMPLED} --slow-tables-from 4 --long-average-steps 8", 7),
    "fast": (f"{TOY} --preset fast --ngram --average-weights --bigram-dim 8 {SAMPLED}", 5),
    "fine-tuned": ("--init-from runs/record92 --device cpu --out runs --steps 8 --preset recurrent", 3),
}


def python(script, line):
    command = [sys.executable, RELEASE / script, *line.split()]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def losses(printed):
    return [float(loss) for loss in re.findall(r"val_loss:(\S+)", printed)]


with tempfile.TemporaryDirectory() as name:
    folder, kept = Path(name), Path(name, "kept")
    paragraphs = [text for page in sorted(RELEASE.glob("docs/[cdm]*.md")) for text in page.read_text().split("\n\n")]
    (folder / "docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    python("data/prepare.py", "docs.jsonl --train-tokenizer 300 --val-share 0.1 --out data")
    shutil.copytree(folder / "data", kept / "data")

    figures = {}
    for run, (flags, step) in RUNS.items():
        every = f"--checkpoint-every {step} --keep-checkpoints 9"
        printed = python("train_gpt.py", f"{flags} --run-id {run} {every}")
        checkpoint = f"runs/{run}/step_{step:06}.pt"
        tuning = f"--init-from {checkpoint} --steps 4 --out tuned --checkpoint-every 0"
        figures[run] = dict(
            checkpoint=checkpoint,
            final_loss=losses(printed)[-1],
            score=losses(python("tools/evaluate.py", checkpoint))[0],
            sample=python("tools/sample.py", f"{checkpoint} --prompt The --tokens 12 --seed 1"),
            fine_tuning=losses(python("train_gpt.py", tuning)),
        )
        (kept / "runs" / run).mkdir(parents=True)
        shutil.copy(folder / checkpoint, kept / checkpoint)
        shutil.copy(folder / "runs" / run / "metrics.jsonl", kept / "runs" / run)
        log = (folder / "runs" / f"{run}.txt").read_text()
        (kept / "runs" / f"{run}.txt").write_text(log[: log.index("\n", log.index(f"{checkpoint}\n")) + 1])

    python("tools/export.py", f"{figures['record92']['checkpoint']} --out kept/exported")
    common = TOY.replace("--out runs", "").replace("--data data --repeat-data", "--data bare --vocab-size 300")
    shutil.copytree(folder / "data", kept / "bare", ignore=shutil.ignore_patterns("*.json"))
    shutil.copytree(kept / "bare", folder / "bare")
    figures["sweep"] = f"--seeds 2 --variant a=--preset=record88 --variant b=--lr-mul=up=2 --out sweep -- {common}"
    python("tools/sweep.py", figures["sweep"])
    shutil.copytree(folder / "sweep", kept / "sweep", ignore=shutil.ignore_patterns("*.png"))

    parts = {run: kept.glob(f"runs/{run}*") for run in RUNS}
    parts["others"] = (path for path in kept.iterdir() if path.name != "runs")
    for part, paths in parts.items():
        with tarfile.open(OUT / f"{part}.tar.xz", "w:xz") as archive:
            for path in sorted(paths):
                archive.add(path, path.relative_to(kept))
    (OUT / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
