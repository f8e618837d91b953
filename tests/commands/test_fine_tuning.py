"""--init-from, through the example in docs/training.md."""

import shutil

import pytest
from experiment_support import training_example
from support import VOCAB, learnable_tokens, refusal, toy_flags, val_losses, write_shard

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint, saved_config
from looped_nanogpt.run.settings import resolve
from looped_nanogpt.run.start import full_run


def test_the_example(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data" / "other").mkdir(parents=True)
    (tmp_path / "data" / "mine").symlink_to(data)
    for seed, name in enumerate(("val", "train")):  # the same language, but in other documents, and with other noise
        tokens = learnable_tokens(10 + seed, 9000)
        write_shard(tmp_path / "data" / "other" / f"{name}.bin", tokens[(tokens % 7 > 0) | (tokens == VOCAB - 1)])
    base, tuned, looped = training_example("--run-id tuned")
    assert full_run([*base, *toy_flags(preset="record88", depth=4, val_every=0)]) == 0
    assert full_run(tuned) == 0 and full_run([*looped, "--steps", "4"]) == 0
    on_other = [word.replace("data/mine", "data/other") for word in base]
    assert full_run([*on_other, *toy_flags(preset="record88", depth=4, val_every=0, run_id="scratch")]) == 0
    losses = {path.stem: val_losses(path) for path in (tmp_path / "logs").glob("*.txt")}
    assert losses["looped"][0] == losses["base"][12]
    assert losses["tuned"][12] < losses["scratch"][12] - 0.1
    assert read_checkpoint(find_checkpoint(tmp_path / "logs" / "looped"))["weights"]["loop.gate"].any()


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        (dict(preset="record92", precision="bf16", candidates=(32, 48, 96), extension_steps=2), 8),
        (dict(preset="recurrent", loop_passes=3, loop_min_passes=1, loop_start=0.3), 8),
        (dict(), 4),
    ],
    ids=["record92", "recurrent", "still tied"],
)
def test_the_first_validation_is_the_checkpoints_last(settings, step, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="0", depth=3, steps=8, checkpoint_every=4, **settings)
    assert full_run(flags) == 0
    start = tmp_path / "0" / f"step_{step:06d}.pt"
    old = saved_config(start)

    again = ["--out", str(tmp_path), "--steps", "4", "--checkpoint-every", "3", "--resume", "auto"]
    assert full_run([*again, "--init-from", str(start), "--run-id", "1"]) == 0
    assert val_losses(tmp_path / "1.txt")[0] == val_losses(tmp_path / "0.txt")[step]
    new = saved_config(tmp_path / "1" / "step_000004.pt")
    first, last = tg.plan_step(new, 0), tg.plan_step(old, min(step, 7))
    assert (first.window_tokens, first.attention_scale, first.tied) == (
        last.window_tokens,
        last.attention_scale,
        step < 8,
    )

    assert full_run([*again, "--init-from", str(tmp_path / "1"), "--run-id", "2"]) == 0  # and so on
    assert val_losses(tmp_path / "2.txt")[0] == val_losses(tmp_path / "1.txt")[4]

    # Requeued after step 3, when the checkpoint that it began with has gone.
    whole = val_losses(tmp_path / "2.txt")
    shutil.rmtree(tmp_path / "1")
    for path in (tmp_path / "2.txt", tmp_path / "2" / "step_000004.pt"):
        path.unlink()
    assert full_run([*again, "--init-from", str(tmp_path / "1"), "--run-id", "2"]) == 0
    assert val_losses(tmp_path / "2.txt") == {4: whole[4]}


def test_a_preset_leaves_the_model_alone_and_a_flag_that_changes_it_is_refused(text_run, tmp_path, monkeypatch, capsys):
    config, _, _ = resolve({"init_from": str(text_run), "preset": ["small"]})
    assert (config.dim, config.ngram_rows, config.step_tokens) == (16, 1000, 32_768)
    flags = "--init-from", text_run, "--out", tmp_path, "--heads", 4
    assert "is from another model" in refusal(tg.main, monkeypatch, capsys, *flags)


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [("record92", "record88", 1), ("record88", "record92", 3), ("pr393", "record88", 3), ("record88", "pr393", 1)],
)
def test_another_recipe_brings_its_own_schedule_to_the_same_model(old, new, passes, data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="old", depth=3, steps=6, preset=old, loop_passes=passes)
    assert full_run(flags) == 0
    tuning = ["--init-from", str(tmp_path / "old"), "--out", str(tmp_path), "--run-id", "new", "--preset", new]
    tuning += ["--val-every", "0", "--steps", "6", "--checkpoint-every", "3"]
    assert full_run(tuning) == 0
    losses = val_losses(tmp_path / "new.txt")
    assert losses[6] < losses[0] == val_losses(tmp_path / "old.txt")[6]

    before, after = (saved_config(tmp_path / name / "step_000006.pt") for name in ("old", "new"))
    assert (after.recipe.name, after.recipe.stages) == (new, tg.RECIPES[new].stages)
    assert (after.cooldown_frac, after.sampled_softmax) == ((0.6, False) if new == "record88" else (0.8, True))
    for cell in ("layers", "table", "pointer", "token_classes"):
        assert getattr(after.recipe, cell) == getattr(before.recipe, cell)
    assert (after.loop_passes, after.loop_gate) == (passes, "add" if passes > 1 else "none")

    # The same command goes on after step 3.
    for path in (tmp_path / "new.txt", tmp_path / "new" / "step_000006.pt"):
        path.unlink()
    assert full_run([*tuning, "--resume", "auto"]) == 0
    assert val_losses(tmp_path / "new.txt")[6] == losses[6]


def test_a_table_of_another_size_is_refused(data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path, run_id="0", depth=2, steps=4)
    assert full_run(flags) == 0
    flags = "--init-from", tmp_path / "0", "--out", tmp_path, "--ngram-rows", 2000  # each hash would find another row
    assert "is from another model (ngram.table)" in refusal(tg.main, monkeypatch, capsys, *flags)
