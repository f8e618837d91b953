"""train_gpt.py in an empty folder, with no package in reach."""

import json
import shutil
import subprocess

import pytest
from support import ENV, ROOT, command, run, toy_flags, val_losses, write_data, write_shard

import train_gpt as tg


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Runs the lone copy. The package may be installed here, so each Python is told that there is none."""
    folder, site = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("site")
    shutil.copy(ROOT / "train_gpt.py", folder)
    (site / "sitecustomize.py").write_text("import sys\nsys.modules['looped_nanogpt'] = None\n")

    def train(*flags, ranks=None, status=0):
        line = command(folder / "train_gpt.py", *flags, ranks=ranks)
        done = subprocess.run(line, cwd=folder, env=ENV | {"PYTHONPATH": str(site)}, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
        return done

    return train


@pytest.mark.parametrize("recipe", [None, *tg.RECIPES])
def test_it_trains_to_the_checkouts_losses_on_one_rank_and_on_two(recipe, alone, data, tmp_path):
    settings = dict(preset=["tiny", recipe] if recipe else ["tiny"], steps=8, micro_batches=2, data=data, out=tmp_path)
    if recipe != "record88":
        settings["candidates"] = 80, 96, 112
    flags = toy_flags(**settings)
    run("train_gpt.py", *flags, "--run-id", "checkout")
    expected = val_losses(tmp_path / "checkout.txt")
    assert expected[8] < expected[0] - 0.1
    for ranks in (None, 2):
        printed = alone(*flags, "--run-id", f"on{ranks}", ranks=ranks).stdout
        assert printed.count("Alone, without the package: no FP8") == 1
        assert val_losses(tmp_path / f"on{ranks}.txt") == pytest.approx(expected, abs=1e-3)

    source, _, _ = (tmp_path / "on2.txt").read_text().partition(f"\n{tg.LOG_RULE}\n")
    assert source + "\n" == (ROOT / "train_gpt.py").read_text()


@pytest.mark.slow
def test_its_model_is_masked_scored_sampled_exported_and_fine_tuned(alone, tmp_path):
    data = write_data(tmp_path / "data", 50257)
    write_shard(data / "toy_val_0.bin", [50256, *tg.load_tokenizer().encode_ordinary("The court held that. " * 20)])
    alone(*toy_flags(vocab_size=50257, depth=3, steps=4, step_tokens=128, data=data, out=tmp_path, run_id="x"))
    log = tmp_path / "x.txt"
    assert "\npair mask: applied" in log.read_text()
    model, final_loss = tmp_path / "x", val_losses(log)[4]

    (score,) = json.loads(run("tools/evaluate.py", model, "--data", data, "--json").stdout)
    assert score["val_loss"] == pytest.approx(final_loss, abs=1e-4)
    assert run("tools/sample.py", model, "--prompt", "The", "--tokens", 3).stdout.startswith("The")
    run("tools/export.py", model, "--out", tmp_path / "exported")
    assert (tmp_path / "exported" / "config.json").exists()

    places = "--data", data, "--out", tmp_path, "--run-id", "tuned"
    run("train_gpt.py", "--init-from", model, "--set", "pair_mask=false", *places)
    assert val_losses(tmp_path / "tuned.txt")[0] == pytest.approx(score["unmasked_val_loss"], abs=1e-4)
    assert "without the package" in run("train_gpt.py", "--resume", model, status=1).stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--resume auto", "--init-from x", "--dry-run", "--train-tokens 1e6", "--fit-memory", "--checkpoint-every 2",
        "--keep-checkpoints 2", "--metrics-every 1", "--tensorboard", "--wandb", "--fp8-layers", "--cuda-graphs",
        "--triton-mlp", "--precision fp8",
    ],
)  # fmt: skip
def test_it_refuses_by_name_what_needs_the_package(flags):
    with pytest.raises(tg.UsageError, match=f"^{flags.split()[0]} .*needs the package"):
        tg.run([*toy_flags(), *flags.split()])


def test_it_refuses_bad_input_in_one_line_and_overwrites_no_run(alone, data, tmp_path):
    flags = toy_flags(depth=2, steps=4, data=data, out=tmp_path, run_id="x")
    assert alone(*flags, "--steps", 0, status=1).stderr == "error: --steps 0: must be a number of at least 4\n"
    alone(*flags)
    before = (tmp_path / "x.txt").read_bytes()
    assert "belongs to an earlier run" in alone(*flags, status=1).stderr
    assert (tmp_path / "x.txt").read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("is_table", "is_an_embedding", "is_table"), ("INTERFACE = 1", "INTERFACE = 0", "= 0")],
)
def test_a_fork_that_the_package_cannot_serve_stops_and_is_offered_to_go_alone(old, new, named, data, tmp_path):
    fork = tmp_path / "fork.py"
    fork.write_text((ROOT / "train_gpt.py").read_text().replace(old, new))
    flags = toy_flags(depth=2, steps=4, data=data, out=tmp_path, run_id="x")
    (line,) = run(fork, *flags, cwd=ROOT, status=1).stderr.splitlines()
    assert named in line and "--alone" in line
    run(fork, *flags, "--alone", cwd=ROOT)
    assert 4 in val_losses(tmp_path / "x.txt")


def test_run_sh_refuses_to_go_alone():
    assert "start train_gpt.py yourself" in run("tools/node/launch.py", "--alone", status=1).stderr
