"""Figures that are held against each other were measured in the same way."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from experiment_support import compared
from support import config_of, learnable_tokens, refusal, run, toy_config, toy_flags, val_losses, write_shard

import train_gpt as tg
from data import prepare
from looped_nanogpt.run.data import check_data, require_own_ids
from looped_nanogpt.run.size import describe_size, flops_counter, outline
from looped_nanogpt.run.start import full_run
from tools import compare, evaluate, sweep
from tools.runs.logs import read_log


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_log(name, losses, unmasked=None, header=()):
    steps = max(losses)
    lines = ["Running Python 3", *header, tg.LOG_RULE]
    lines += [f"step:{at}/{steps} val_loss:{loss} train_time:{at}ms step_avg:1ms" for at, loss in losses.items()]
    lines += ["  train_loss:1.0", f"  unmasked_val_loss:{unmasked} pointer_alpha:0.1"] if unmasked else []
    Path(name).write_text("\n".join([tg.LOG_RULE, *lines, ""]))
    return name


def test_the_mask_counts_only_if_both_sides_have_it(capsys):
    plain = write_log("plain.txt", {0: 9.0, 4: 5.0})
    masked = write_log("masked.txt", {0: 9.0, 4: 4.9}, unmasked=5.1)
    longer = write_log("longer.txt", {0: 9.0, 4: 5.1, 8: 4.7}, unmasked=4.8)

    result = compared(capsys, plain, masked)[0]
    assert result["comparisons"][0]["loss"]["mean"] == pytest.approx(0.1) and "pair mask" in result["warnings"][0]
    result = compared(capsys, masked, longer)[0]
    assert result["comparisons"][0]["loss"]["mean"] == pytest.approx(-0.2) and not result["warnings"]
    assert [group["curve"]["4"] for group in result["groups"]] == [5.1, 5.1]


def test_a_published_loss_under_the_mask_is_held_only_against_its_like(capsys):
    result = compared(capsys, "pr391-8xh100", "pr393-8xh100")[0]
    assert result["comparisons"][0]["loss"]["mean"] == pytest.approx(0.0005) and not result["warnings"]
    assert [group["time_s"]["mean"] for group in result["groups"]] == [34.86, 31.29]
    result = compared(capsys, "record92-8xh100", "pr393-8xh100")[0]
    assert result["comparisons"][0]["verdict"].startswith("loss not comparable")


def test_the_close_up_shows_no_more_than_the_main_panel(monkeypatch):
    figures = []
    monkeypatch.setattr("tools.runs.plot._save", lambda figure, path: figures.append(figure))
    logs = write_log("a.txt", {0: 9.0, 4: 5.0}), write_log("b.txt", {0: 9.0, 4: 7.0})
    compare.run([*logs, "--plot", "x.png"])
    main, _, close_up = figures[0].axes
    assert main.get_ylim()[0] <= close_up.get_ylim()[0] < 5 and 7 < close_up.get_ylim()[1] <= main.get_ylim()[1]


def test_the_best_step_is_chosen_without_the_mask(capsys):
    log = write_log("x.txt", {0: 9.0, 4: 5.0, 8: 4.99}, unmasked=5.01)
    assert compared(capsys, log, "--best")[0]["groups"][0]["steps"] == [4]


def test_a_scaling_curve_charges_the_best_step_alone_and_has_no_mask(capsys):
    logs, expected = [], []
    for heads, best, unmasked in ((2, 5.0, None), (4, 4.5, None), (8, 4.3, 4.2)):
        config = toy_config(heads=heads)
        model = outline(config)
        header = f"Settings: {json.dumps(tg.config_data(config))}", describe_size(model)[0]
        logs.append(write_log(f"{heads}.txt", {0: 9.0, 4: best, 12: 4.1 if unmasked else 5.3}, unmasked, header))
        plans = [tg.plan_step(config, step) for step in range(12 if unmasked else 4)]
        expected.append(sum(flops_counter(model)(plan) * sum(plan.micro_tokens) for plan in plans))
    compare.run([*logs, "--best", "--scaling", "--json"])
    sizes = json.loads(capsys.readouterr().out)["sizes"]
    assert [size["flops"] for size in sizes] == pytest.approx(expected, rel=1e-3)
    assert [size["loss"] for size in sizes] == [5.0, 4.5, 4.2]


@pytest.mark.slow
def test_bits_per_byte_and_fine_tuning_gain_nothing_from_the_mask(capsys):
    Path("a.txt").write_text(" ".join(f"The {i}th lamp is by the river." for i in range(900)))
    prepare.run(["a.txt", "--out", "d"])
    settings = dict(vocab_size=50257, data="d", depth=2, steps=4, val_tokens=200, candidates=(256, 512, 1024))
    assert full_run(toy_flags(**settings, run_id="base")) == 0
    capsys.readouterr()
    evaluate.run(["logs/base", "--json"])
    (scored,) = json.loads(capsys.readouterr().out)
    size = len(tg.load_tokenizer().decode_bytes(tg.open_shard(Path("d/val_000000.bin"))[1:201].tolist()))
    assert scored["val_loss"] < scored["unmasked_val_loss"] - 1e-3
    assert scored["bits_per_byte"] == pytest.approx(200 * scored["unmasked_val_loss"] / np.log(2) / size)

    assert full_run(["--init-from", "logs/base", "--run-id", "tuned", "--lr-scale", "0"]) == 0
    losses = list(val_losses(Path("logs/tuned.txt")).values())
    assert losses == pytest.approx([scored["unmasked_val_loss"]] * 2, abs=1e-4)


def test_a_sweep_fits_all_its_variants_alike_and_refuses_what_it_cannot(data, monkeypatch, capsys):
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(memory // 10_000_000))  # as a small GPU
    monkeypatch.setattr(sweep, "plot", lambda *_: None)
    Path("fork.py").write_text(tg.own_source())
    flags = toy_flags(data=data, depth=3, steps=4)
    del flags[flags.index("--ngram-rows") : flags.index("--ngram-rows") + 2]

    def command(*variants):
        return ["--out", "s", "--seeds", "1", *(f"--variant={variant}" for variant in variants), "--", *flags]

    assert "variant plain is not fitted" in refusal(
        sweep.main, monkeypatch, capsys, *command("a=", "plain=--preset pr393")
    )
    variants = "base=", "deep=fork.py --depth 5"
    assert sweep.run(command(*variants)) == 0
    rows = [read_log(Path(f"s/{name}/seed1.txt"))[0].settings["ngram_rows"] for name in ("base", "deep")]
    assert rows[0] == rows[1] < 110_000
    assert "change --out" in refusal(sweep.main, monkeypatch, capsys, *command(*variants, "deeper=--depth 7"))
    assert sweep.run(command(*variants, "shallow=--depth 2")) == 0
    assert read_log(Path("s/shallow/seed1.txt"))[0].settings["ngram_rows"] == rows[0]


def test_the_logged_norm_is_the_one_that_the_clip_limits(data):
    def first_row(name, **more):
        assert full_run(toy_flags(data=data, depth=2, steps=4, metrics_every=1, run_id=name, **more)) == 0
        return json.loads(Path(f"logs/{name}/metrics.jsonl").read_text().splitlines()[1])

    free = first_row("free")
    clipped = first_row("clipped", grad_clip=free["grad_norm"] / 4)
    assert clipped["grad_norm"] == pytest.approx(free["grad_norm"], rel=1e-4)
    assert clipped["grad_norm/down"] == pytest.approx(free["grad_norm/down"] / 4, rel=1e-4)


def test_a_larger_vocabulary_than_gpt2s_must_say_where_documents_start():
    with pytest.raises(tg.UsageError, match="--document-start"):
        config_of("--vocab-size 128256")
    assert config_of("--vocab-size 128256 --document-start 128000").start_token == 128000
    assert config_of("--vocab-size 50304").start_token == 50256


@pytest.mark.parametrize(
    ("ids", "refused"), [([50256, 101, 9], True), ([50000, 7], True), ([101, 60_000, 50256], False)]
)
def test_gpt2s_ids_are_refused_under_a_larger_tokenizer(ids, refused, tmp_path):
    write_shard(tmp_path / "train_0.bin", ids)
    config = toy_config(data=str(tmp_path), vocab_size=64_000, document_start=101, own_tokenizer=True)
    if refused:
        with pytest.raises(tg.UsageError, match="GPT-2's ids"):
            require_own_ids(config)
    else:
        require_own_ids(config)


def test_a_model_with_its_own_tokenizer_is_not_tuned_on_unrecorded_shards(data):
    Path("a.txt").write_text(" ".join(f"The {i}th lamp is by the river." for i in range(900)))
    prepare.run(["a.txt", "--out", "d", "--train-tokenizer", "300"])
    flags = toy_flags(data="d", depth=2, steps=4, run_id="base")
    assert full_run(flags[2:]) == 0  # without its --vocab-size
    tuning = ["--init-from", "logs/base", "--data", str(data), "--dry-run"]
    with pytest.raises(tg.UsageError, match="no vocabulary.json"):
        full_run(tuning)
    assert full_run([*tuning, "--tokenizer", "d"]) == 0


@pytest.mark.parametrize("steps", [4, 5, 6, 40])
def test_split_data_is_counted_as_packing_would(steps, tmp_path):
    for index, count in enumerate((1793, 700, 900)):
        write_shard(tmp_path / f"train_{index}.bin", learnable_tokens(index, count))
    write_shard(tmp_path / "val_0.bin", learnable_tokens(9, 100))
    config = toy_config(data=str(tmp_path), steps=steps, repeat_data=True)
    packer = tg.Packer(config, tg.find_shards(config, "train"), tg.Position())
    for step in range(steps):
        packer.take_step(tg.plan_step(config, step))
    checked = check_data(config)
    assert checked.epochs == packer.passed / 3393 and len(checked.shards) == 1 + min(3, packer.at.shard + 1)


def test_run_sh_has_its_own_name_and_the_size_flags_in_its_help():
    printed = run("tools/node/launch.py", "--help").stdout
    assert printed.startswith("usage: ./run.sh") and "--heads" in printed and "--train-tokens" in printed
