"""What a run of another size needs: its count of FLOPs, a budget of tokens, rates, schedules and a scaling curve."""

import io
import json
import math
import re
import shlex
import sys

import pytest
import torch
from experiment_support import compared, log_text, put
from support import config_of, refusal, run, toy_config, toy_flags, trainer_of, val_losses
from torch.utils.flop_counter import FlopCounterMode

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from looped_nanogpt.run.data import scheduled_tokens
from looped_nanogpt.run.size import flops_counter
from looped_nanogpt.run.start import full_run
from tools import compare, sweep

SIZE = re.compile(r"^Size: (\d+) parameters, and (\d+) in tables; (\S+) FLOPs in (\d+) steps$", re.MULTILINE)


@pytest.mark.parametrize("recipe", ["record88", "pr393"])
def test_the_log_and_a_dry_run_give_the_size_of_the_checkpoint(recipe, data, tmp_path, capsys):
    flags = toy_flags(data=data, out=tmp_path, run_id="x", depth=3, steps=4, preset=recipe)
    assert full_run([*flags, "--dry-run"]) == 0
    (line,) = SIZE.findall(capsys.readouterr().out)
    assert full_run(flags) == 0
    assert SIZE.findall((tmp_path / "x.txt").read_text()) == [line]

    weights = read_checkpoint(find_checkpoint(tmp_path / "x"))["weights"]
    tables = [weight for name, weight in weights.items() if re.fullmatch(r"head|.*embed.*|.*\.table", name)]
    assert int(line[1]) == sum(map(torch.numel, tables))
    assert int(line[0]) + int(line[1]) == sum(map(torch.numel, weights.values()))


@pytest.mark.parametrize("loop", [{}, dict(loop_passes=3), dict(loop_passes=3, loop_backprop=1)])
def test_the_flops_are_those_that_torch_counts(loop, data):
    """With windows of one token and without attention's products, which on a CPU include much that is masked."""
    config = toy_config(preset=["record88"], data=str(data), depth=4, heads=8, head_dim=32, windows=(1, 1), **loop)
    trainer = trainer_of(config)
    ((plan, work, _),) = trainer.loader.training([tg.plan_step(config, 0)], tg.Position())
    with FlopCounterMode(display=False) as counter:
        trainer.forward_backward(work.batches[0], plan, None)
    counts = counter.get_flop_counts()["Global"]
    counted = sum(counts.values()) - counts.get(torch.ops.aten.bmm, 0)
    assert flops_counter(trainer.model)(plan) * sum(plan.micro_tokens) == pytest.approx(counted, rel=0.03)


def test_the_progress_bar_shows_the_loss(data, tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    assert full_run(toy_flags(data=data, out=tmp_path, run_id="x", depth=2, steps=8, metrics_every=1)) == 0
    shown = {float(loss) for loss in re.findall(r"tokens/s, loss ([\d.]+)", terminal.getvalue())}
    rows = map(json.loads, (tmp_path / "x" / "metrics.jsonl").read_text().splitlines())
    assert shown and shown <= {round(row["train_loss"], 3) for row in rows}


@pytest.mark.parametrize("flags", ["--preset full", "--preset full --preset record88", "--step-tokens 4096"])
@pytest.mark.parametrize("budget", ["2e9", "123456789"])
def test_a_budget_gives_the_most_steps_within_it(flags, budget):
    config = config_of(f"{flags} --train-tokens {budget}")
    one_more = config_of(f"{flags} --steps {config.steps + 1}")
    assert config == config_of(f"{flags} --steps {config.steps}")
    assert scheduled_tokens(config) <= float(budget) < scheduled_tokens(one_more)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--train-tokens 1e6 --steps 100", "drop it, or --steps"),
        ("--train-tokens 10", "must be from"),
        ("--train-tokens nan", "must be from"),
        ("--train-tokens 1e30", "must be from"),
        ("--warmup-frac 2", "from 0 to 1"),
        ("--grad-clip 0", "--grad-clip"),
        ("--data a --data b", "mix them first: python data/prepare.py a b --out DIR"),
    ],
)
def test_bad_flags_are_one_line(flags, words, monkeypatch, capsys):
    assert words in refusal(tg.main, monkeypatch, capsys, "--device", "cpu", *flags.split())


def test_the_advice_for_two_folders_of_data_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        put(tmp_path / f"{name}.jsonl", "".join(json.dumps({"text": f"{name} {i}"}) + "\n" for i in range(400)))
        run("data/prepare.py", f"{name}.jsonl", "--out", name)
    _, script, *words = shlex.split(
        refusal(tg.main, monkeypatch, capsys, "--data=a", "--data=b").partition("first:")[2]
    )
    run(script, *words)
    start = tg.open_shard(min((tmp_path / "DIR").glob("*train*.bin")))[:300]
    assert {"a", "b"} <= set(tg.load_tokenizer().decode(start.tolist()).replace("<|endoftext|>", " ").split())


@pytest.mark.parametrize(
    "presets",
    ["laptop", *(f"{size} --preset {recipe}" for size in ("full", "small", "tiny") for recipe in tg.RECIPES)],
)
def test_the_rule_leaves_the_presets_rates_alone(presets):
    config = config_of(f"--preset {presets}")
    near = config_of(f"--preset {presets} --steps {config.steps * 11 // 10}")
    assert (config.lr_scale, config.head_lr_scale, near.lr_scale) == (1, 1, 1)


@pytest.mark.parametrize(
    ("flags", "final_lr_frac"),
    [
        ("--steps 200", 0.8),
        ("--steps 306", 0.4),
        ("--steps 464", 0.3),
        ("--train-tokens 1e6", 0.3),
        ("--steps 464 --preset record92 --lr-scale 1", 0.4),
        ("--steps 464 --final-lr-frac 0.8", 0.8),
        ("--steps 5000 --preset record88", 0.15),
        ("--steps 5000 --preset full", 0.3),
    ],
)
def test_a_longer_tiny_run_cools_down_as_its_recipe_does(flags, final_lr_frac):
    assert config_of(flags).final_lr_frac == final_lr_frac


def test_the_rates_follow_the_width_and_the_length_unless_a_flag_says_otherwise(data, tmp_path):
    larger = "--preset full --preset record88 --heads 24 --steps 22000"
    assert (config_of(larger).lr_scale, config_of(larger).head_lr_scale) == (0.5, 0.5)
    assert (config_of(f"{larger} --lr-scale 1").lr_scale, config_of(f"{larger} --lr-scale 1").head_lr_scale) == (1, 0.5)

    def head_after(name, *flags):
        common = toy_flags(data=data, out=tmp_path, run_id=name, depth=2, steps=4, preset="record88", head_dim=64)
        assert full_run([*common, "--no-bigram", *flags]) == 0
        return read_checkpoint(find_checkpoint(tmp_path / name))["weights"]["head"]

    by_rule = head_after("rule", "--lr-scale", "0.25")  # four times tiny's width
    by_hand = "--head-lr-scale 1 --lr-mul head=4 --muon-lr 0.00575 --adam-lr 0.002"
    torch.testing.assert_close(by_rule, head_after("by hand", *by_hand.split()), atol=1e-5, rtol=0)
    assert "\nRates: --lr-scale 0.25 --head-lr-scale 0.5\n" in (tmp_path / "rule.txt").read_text()


@pytest.mark.parametrize(
    ("shape", "fallen"), [("linear", 0.25), ("cosine", (1 - math.cos(math.pi / 4)) / 2), ("sqrt", 0.5)]
)
def test_warm_up_and_the_cooldowns(shape, fallen):
    flat = " ".join(f"--set stages.{i}.lr=1" for i in range(3))
    schedule = "--steps 200 --extension-steps 0 --cooldown-frac 0.4 --final-lr-frac 0.2 --warmup-frac 0.05"
    config = config_of(f"--preset record88 {flat} {schedule} --cooldown-shape {shape}")
    rates = [tg.plan_step(config, step).lr for step in range(200)]
    assert rates[:10] == pytest.approx([i / 10 for i in range(1, 11)]) and set(rates[9:121]) == {1}
    assert rates[140] == pytest.approx(1 - 0.8 * fallen) and rates[199] == pytest.approx(0.2, abs=0.011)


def test_a_clip_that_is_never_reached_changes_no_bit(data, tmp_path):
    weights = {}
    for name, flags in (("unset", []), ("high", ["--grad-clip", "1e6"])):
        assert full_run([*toy_flags(data=data, out=tmp_path, run_id=name, depth=2, steps=6), *flags]) == 0
        weights[name] = read_checkpoint(find_checkpoint(tmp_path / name))["weights"]
    torch.testing.assert_close(weights["high"], weights["unset"], atol=0, rtol=0)


def test_the_clip_holds_the_norm_of_all_gradients_on_any_number_of_ranks(data, tmp_path):
    """The metrics' norms are of the gradients as they are applied, and Adam's are sums over two steps."""
    settings = dict(data=data, out=tmp_path, depth=3, steps=8, metrics_every=1, slow_tables_from=8)
    flags = toy_flags(grad_clip=0.01, **settings)
    assert full_run([*flags, "--run-id", "one"]) == 0
    run("train_gpt.py", *flags, "--run-id", "two", ranks=2)
    assert full_run([*toy_flags(**settings), "--run-id", "unclipped"]) == 0
    one, two, unclipped = (val_losses(tmp_path / f"{name}.txt") for name in ("one", "two", "unclipped"))
    assert two == pytest.approx(one, abs=2e-4) and abs(unclipped[8] - one[8]) > 2e-3

    groups = toy_config().recipe.groups
    for name in ("one", "two"):
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        row = next(row for row in rows if row.get("grad_norm/ngram"))
        norms = {key.partition("/")[2]: norm for key, norm in row.items() if key.startswith("grad_norm/")}
        means = [norm / tg.UPDATE_RULES[groups[group].optimizer].every for group, norm in norms.items()]
        assert math.hypot(*means) / (256 / 8) == pytest.approx(0.01, rel=1e-3)


def sized_logs(folder, law, flops=(1e12, 4e12, 2e13, 1e14, 1e15)):
    sizes = [
        f"Size: {1000 * i + 1000} parameters, and 5 in tables; {x:.3e} FLOPs in 10 steps\n" for i, x in enumerate(flops)
    ]
    return [put(folder / f"s{i}" / "x.txt", log_text(law(x), more=sizes[i])).parent for i, x in enumerate(flops)]


def test_the_fit_finds_a_power_law_and_predicts_the_largest_from_the_others(tmp_path, capsys):
    def law(flops):
        return 2.5 + 120 * flops**-0.15

    groups = sized_logs(tmp_path, lambda flops: law(flops) + 0.1 * (flops == 1e15))
    result, _ = compared(capsys, *reversed(groups), "--scaling", "--plot", tmp_path / "curve.svg")
    assert [size["parameters"] for size in result["sizes"]] == [1000, 2000, 3000, 4000, 5000]
    assert result["held_out"]["law"] == pytest.approx(dict(floor=2.5, factor=120, exponent=0.15), rel=0.02)
    assert result["held_out"]["predicted"] == pytest.approx(law(1e15), abs=2e-3)
    assert "training FLOPs" in (tmp_path / "curve.svg").read_text()
    compare.run([*map(str, groups), "--scaling"])
    assert re.search(r"it reached 3\.27\d\d \(\+0\.(099|100)\d\)", capsys.readouterr().out)


def test_runs_that_make_no_curve_are_refused(tmp_path, monkeypatch, capsys):
    def why(*groups):
        return refusal(compare.main, monkeypatch, capsys, *groups, "--scaling")

    groups = sized_logs(tmp_path, lambda flops: 40 * flops**-0.08)
    assert "at least 3 different sizes" in why(*groups[:2])
    assert "does not say its FLOPs" in why(*groups, put(tmp_path / "old.txt", log_text(3.0)))
    size = "Size: 1 parameters, and 5 in tables; 1.000e+16 FLOPs in 10 steps\n"
    assert "different tokens" in why(*groups, put(tmp_path / "other.txt", log_text(3.0, validation="2", more=size)))
    assert "does not fall" in why(*sized_logs(tmp_path / "rising", lambda flops: math.log10(flops) / 4))


@pytest.mark.slow
def test_a_sweep_of_sizes_draws_the_curve(data, tmp_path):
    variants = [f"--variant=s{steps}=--steps {steps}" for steps in (4, 8, 16)]
    flags = toy_flags(data=data, depth=2, repeat_data=True)
    assert sweep.run(["--scaling", "--out", str(tmp_path), "--seeds", "1", *variants, "--", *flags]) == 0
    assert "Fitted to all: loss = " in (tmp_path / "README.md").read_text() and (tmp_path / "scaling.png").exists()
