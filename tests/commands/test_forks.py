"""An edit to the script takes effect, or stops the run with one line that says what to change."""

import json
import re

import pytest
import torch
from forks import DOCUMENTED, EDITS, LAST_ROW, LINEAR_GROUPS, NEW_LINEAR, OTHERS, after, last_row, load_fork, write_fork
from support import LOOPED_88, STOCK, refusal, run, toy_flags, val_losses

import train_gpt as tg
from looped_nanogpt.run.checkpoints import find_checkpoint, read_checkpoint
from tools import evaluate, export, sample
from tools.common.scripts import bound_to

RECIPES = {
    "default": dict(candidates=(48, 64, 96)),
    "pr391": dict(preset="pr391", candidates=(48, 64, 96)),
    "record88": dict(preset="record88"),
    "record92": dict(preset="record92", candidates=(48, 64, 96)),
}


def train(trainer, data, out, run_id="x", **settings):
    """Returns the validation losses, and the log without its source."""
    settings = dict(steps=6, val_every=0, val_tokens=256, step_tokens=128) | settings
    assert trainer.full_run(toy_flags(data=data, out=out, run_id=run_id, **settings)) == 0
    log = out / f"{run_id}.txt"
    return list(val_losses(log).values()), log.read_text().partition("\n" + tg.LOG_RULE + "\n")[2]


def final_weights(out, run_id="x"):
    return read_checkpoint(find_checkpoint(out / run_id))["weights"]


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    """A recipe's stock run: its last training loss, in full, and its folder."""
    out = tmp_path_factory.mktemp("stock")

    def of(recipe):
        if not (out / recipe).exists():
            train(STOCK, data, out, recipe, **RECIPES[recipe])
        return last_loss(out / recipe), out / recipe

    return of


def last_loss(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def test_the_page_works_through_eight_edits():
    assert len(DOCUMENTED) == 8 and {"Grouped-query attention", "Another hash"} < set(DOCUMENTED)


CASES = [(name, recipe) for name in DOCUMENTED for recipe in RECIPES] + [(name, "record88") for name in OTHERS]


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case[0] in OTHERS or case[1] in ("pr391", "record92")))
        for case in CASES
    ],
)
def test_an_edit_trains_and_changes_the_loss(name, recipe, data, stock, tmp_path):
    fork = load_fork(tmp_path, EDITS[name])
    losses, log = train(fork, data, tmp_path, **RECIPES[recipe])
    assert losses[-1] < losses[0] - 0.05 and "cut off" not in log
    assert ("not using the fused training loss" in log) == (name in ("A z-loss", "tanh cap", "head bias"))
    assert ("not using the fused validation loss" in log) == (name in ("tanh cap", "head bias"))
    assert last_loss(tmp_path / "x") != stock(recipe)[0]
    weights = final_weights(tmp_path)
    start = fork.GPT(fork.saved_config(find_checkpoint(tmp_path / "x")))
    assert [key for key, before in start.named_parameters() if torch.equal(before, weights[key])] == []


def test_a_swiglus_gate_is_averaged_with_its_group_and_is_not_fine_tuned_as_another_mlp(
    data, tmp_path, monkeypatch, capsys
):
    train(load_fork(tmp_path, DOCUMENTED["A SwiGLU"]), data, tmp_path, depth=2, **RECIPES["record92"])
    state = read_checkpoint(find_checkpoint(tmp_path / "x"))["optimizer"]
    assert state["blocks.0.mlp.gate"]["long_fourths"].any() and set(state["blocks.0.mlp.gate"]) == set(
        state["blocks.0.mlp.up"]
    )
    assert "is not this file's" in refusal(tg.main, monkeypatch, capsys, "--init-from", tmp_path / "x")


GELU = [("hidden = F.relu(hidden).square()", "hidden = F.gelu(hidden)")]


@pytest.mark.parametrize("flag", ["--init-from", "--resume"])
def test_weights_never_go_on_in_a_model_with_another_mlp(flag, data, stock, tmp_path, monkeypatch, capsys):
    fork = load_fork(tmp_path, GELU)
    train(fork, data, tmp_path, depth=2)
    elsewhere = "--out", tmp_path, "--run-id", "on"
    assert "is not this file's" in refusal(tg.main, monkeypatch, capsys, flag, tmp_path / "x", *elsewhere)
    assert "is not this file's" in refusal(fork.main, monkeypatch, capsys, flag, stock("record88")[1], *elsewhere)


def test_fine_tuning_follows_this_files_optimizers_but_not_other_layers(stock, tmp_path, monkeypatch, capsys):
    flags = ["--init-from", str(stock("record92")[1]), "--out", str(tmp_path), "--steps", "4"]
    assert load_fork(tmp_path, DOCUMENTED["A new optimizer"]).full_run([*flags, "--run-id", "lion"]) == 0
    assert "mean" in read_checkpoint(find_checkpoint(tmp_path / "lion"))["optimizer"]["blocks.0.mlp.down"]
    with_conv = load_fork(tmp_path, DOCUMENTED["A new layer"])
    assert "the layers of" in refusal(with_conv.main, monkeypatch, capsys, *flags)


def test_edited_stages_reach_the_tools_with_no_script(data, tmp_path, capsys):
    windows = [
        ("longest_document=24, short_window=6, long_window=13", "longest_document=24, short_window=2, long_window=4")
    ]
    losses, _ = train(load_fork(tmp_path, windows), data, tmp_path, depth=3, **RECIPES["record92"])
    capsys.readouterr()
    evaluate.run([str(tmp_path / "x"), "--json"])
    assert round(json.loads(capsys.readouterr().out)[0]["val_loss"], 4) == losses[-1]
    export.run([str(tmp_path / "x"), "--out", str(tmp_path / "exported")])
    settings = json.loads((tmp_path / "exported" / "config.json").read_text())["settings"]
    assert tg.validation_plan(tg.config_from_data(settings, "it"), 6).window_tokens["short"] == 2 * 2


def test_the_new_layer_keeps_the_kv_cache(data, tmp_path):
    edits = DOCUMENTED["A new layer"], DOCUMENTED["Grouped-query attention"], DOCUMENTED["Another hash"]
    train(load_fork(tmp_path, *edits), data, tmp_path, **RECIPES["default"])
    with bound_to(tmp_path / "fork.py"):
        from tools.inference.kv_cache import Decoder, cache_problem
        from tools.inference.trained import Trained, checkpoint_parser

        trained = Trained(checkpoint_parser("").parse_args([str(tmp_path / "x")]))
        assert any(block.conv is not None for block in trained.model.blocks)
        assert cache_problem(Decoder(trained.model, trained.inputs)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        [*DOCUMENTED, "inserted layer", "skip into attention", "extension lr", "stage duration"],
        ["tanh cap", "head bias", "auxiliary loss", "nn.Linear", "last without value_embed", "layer without MLP"],
        ["appended layer", "last without bigram"],
    ],
    ids=lambda names: names[0],
)
def test_edits_train_compiled_as_they_do_eager(names, data, tmp_path):
    fork = load_fork(tmp_path, *(EDITS[name] for name in names))
    recipe = LOOPED_88  # whose tables most of those edit
    eager, _ = train(fork, data, tmp_path, "eager", **recipe)
    compiled, log = train(fork, data, tmp_path, "compiled", compile=True, **recipe)
    assert "compile=inductor" in log
    assert compiled == pytest.approx(eager, abs=2e-3)


@pytest.mark.slow
def test_new_matrices_train_in_bfloat16_and_on_two_ranks(data, tmp_path):
    script = write_fork(tmp_path, *DOCUMENTED.values(), OTHERS["nn.Linear"])
    flags = toy_flags(data=data, out=tmp_path, run_id="x", steps=6, precision="bf16", checkpoint_every=3)
    run(script, *flags, ranks=2)
    losses = val_losses(tmp_path / "x.txt")
    assert losses[6] < losses[0] - 0.1
    run(script, "--resume", tmp_path / "x" / "step_000003.pt", "--run-id", "resumed")
    assert val_losses(tmp_path / "resumed.txt")[6] == pytest.approx(losses[6], abs=0.02)


SWIGLU = [
    after("        self.up = matrix(hidden_dim, dim)\n", "        self.w1 = self.w2 = matrix(hidden_dim, dim)\n"),
    after("  # starts at zero. Stored (in, out), to have the shape of `up`\n", "        self.w2 = matrix(64, dim)\n"),
]
REFUSED = [
    (
        [('Layer(attention=False, skip_from="early"),\n    Layer', "Layer(attention=False, xsa=True),\n    Layer")],
        "sets xsa",
    ),
    ([("Layer(xsa=True),\n", 'Layer(xsa=True, reads="middle"),\n')], "layers.4 reads"),
    ([("Layer(xsa=True),\n", 'Layer(xsa=True, save_as="x"),\n')], "layers.4.save_as must be a list"),
    (last_row(LAST_ROW * 2), "MUDD in 2 layers"),
    ([("long_window=13, lr=1.0", "long_window=13, duration=2, lr=1.0")], "--extension-steps"),
    ([('Group("mlp.up", "muon"', 'Group("mlp.up", "lion"')], "UPDATE_RULES has"),
    ([('Group("smear.gate", "adam"', 'Group("smear.gate", "muon"')], "takes only matrices"),
    (NEW_LINEAR, LINEAR_GROUPS),
    ([("shrinking))\n    p.weight.copy_(p.master)\n", "shrinking))\n")], "end with p.weight.copy_(p.master)"),
    (SWIGLU, 'Group("mlp.w1 mlp.w2", "muon"'),
]


@pytest.mark.parametrize(("edit", "words"), REFUSED, ids=[words[:20] for _, words in REFUSED])
def test_an_edit_that_cannot_work_gets_one_line(edit, words, data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path / "logs", preset="record88")
    assert words in refusal(load_fork(tmp_path, edit).main, monkeypatch, capsys, *flags)
    assert not (tmp_path / "logs").exists()


IN_A_HOOK = after(
    "    def validated(self, plan: Plan, losses: dict[str, float]) -> None:\n", '        self.log.line("my figure")\n'
)
OWN_OPTIMIZER = "return Optimizer(self.config, self.model,", "return Optimizer(replace(self.config), self.model,"
AFTER_AN_UPDATE = after("        bank.update(plan, bank.numbers(plan))\n", "        bank.weight.clamp_(-1, 1)\n")
ROWS_GRAD = "        return self.rows_in_use.grad\n", "        return self.rows_in_use.grad.clamp(-1, 1)\n"


@pytest.mark.parametrize(
    ("edit", "name", "own"),
    [
        (IN_A_HOOK, "Hooks.validated", "RunHooks.validated"),
        (OWN_OPTIMIZER, "Trainer.new_optimizer", "FastTrainer.new_optimizer"),
        (AFTER_AN_UPDATE, "Optimizer.update", "FastOptimizer.update"),
        (ROWS_GRAD, "RowBank.rows_grad", "FastRowBank.rows_grad"),
    ],
    ids=["a hook", "the optimizer", "an update", "the rows"],
)
def test_an_edit_of_a_method_that_the_package_replaces_is_an_error(
    edit, name, own, data, tmp_path, monkeypatch, capsys
):
    flags = toy_flags(data=data, out=tmp_path / "logs", **LOOPED_88, set="table=ngram")
    message = refusal(load_fork(tmp_path, [edit]).main, monkeypatch, capsys, *flags)
    assert f"would bypass your {name}; make that edit in its {own} instead, or pass --alone" in message
    assert not (tmp_path / "logs").exists()


def test_an_edit_of_a_hook_runs_alone_and_needs_no_script_in_the_tools(data, tmp_path):
    flags = toy_flags(data=data, out=tmp_path, run_id="run", checkpoint_at_end=True)
    assert "my figure" in run(write_fork(tmp_path, [IN_A_HOOK]), *flags, "--alone").stdout
    assert "val_loss:" in run("tools/evaluate.py", tmp_path / "run", "--data", data).stdout


def test_an_edit_of_the_gather_is_an_error_only_where_tables_travel_by_row(data, tmp_path):
    gather = "        return self.world.start_gather(self.weights, self.weight)\n"
    fork = write_fork(tmp_path, [(gather, '        print("my gather")\n' + gather)])
    flags = toy_flags(data=data, out=tmp_path, preset="record92", candidates=(32, 48, 96))
    assert "would bypass your Bank.gather" in run(fork, *flags, ranks=2, status=1).stderr
    assert "my gather" in run(fork, *flags, "--set", "groups.value_embed.sparse=false", ranks=2).stdout


def test_warm_up_names_what_is_cut_off_from_the_loss(data, tmp_path):
    edit = [("bare_x0 = rms(e)\n", "bare_x0 = rms(e.detach())\n")]
    _, log = train(load_fork(tmp_path, edit), data, tmp_path, depth=2)
    assert "cut off from the loss, and will not learn: embed, smear.gate, smear.scale\n" in log


def test_dropout_is_off_in_validation(data, tmp_path, monkeypatch, capsys):
    edit = [
        ("        return hidden @ self.down\n", "        return F.dropout(hidden, 0.5, self.training) @ self.down\n")
    ]
    losses, _ = train(load_fork(tmp_path, edit), data, tmp_path, depth=2)
    capsys.readouterr()
    monkeypatch.setattr("sys.argv", ["evaluate", str(tmp_path / "x"), "--json", "--script", str(tmp_path / "fork.py")])
    assert evaluate.main() == 0
    assert round(json.loads(capsys.readouterr().out)[0]["val_loss"], 4) == losses[-1]


def test_the_tools_run_a_forks_checkpoint_only_through_the_fork(data, tmp_path, monkeypatch, capsys):
    trap = [after("GPT2_VOCAB = 50257\n", f"Path({str(tmp_path / 'executed')!r}).touch()\n")]
    losses, _ = train(load_fork(tmp_path, OTHERS["tanh cap"], trap), data, tmp_path, depth=2)
    (tmp_path / "executed").unlink()
    for tool in (evaluate, sample):
        message = refusal(tool.main, monkeypatch, capsys, tmp_path / "x")
        assert "differs from that of train_gpt.py" in message and "--script" in message
    assert not (tmp_path / "executed").exists()

    done = run("tools/evaluate.py", tmp_path / "x", "--script", tmp_path / "fork.py")
    assert float(re.search(r"val_loss:(\S+)", done.stdout)[1]) == losses[-1] and done.stderr == ""
    evaluate.run([str(tmp_path / "x"), "--script", tg.__file__])
    assert "warning: the model that wrote" in capsys.readouterr().err
    assert "no such file" in refusal(evaluate.main, monkeypatch, capsys, tmp_path / "x", "--script", "nowhere.py")


def test_a_fork_that_only_trains_otherwise_needs_no_script(data, tmp_path, capsys):
    comment = [after("class Smear(nn.Module):\n", "    # A remark.\n")]
    edits = DOCUMENTED["A z-loss"], DOCUMENTED["A new optimizer"], OTHERS["auxiliary loss"], comment
    losses, _ = train(load_fork(tmp_path, *edits), data, tmp_path, depth=2)
    capsys.readouterr()
    evaluate.run([str(tmp_path / "x"), "--json"])
    assert round(json.loads(capsys.readouterr().out)[0]["val_loss"], 4) == losses[-1]
