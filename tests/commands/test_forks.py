"""An edit to Part I takes effect, or stops the run with one line that says what to change."""

import json
import re

import pytest
import torch
from forks import DOCUMENTED, EDITS, LAST_ROW, LINEAR_GROUPS, NEW_LINEAR, OTHERS, after, last_row, load_fork, write_fork
from support import refusal, run, toy_flags, val_losses

import train_gpt as tg
from tools import evaluate, sample


def train(trainer, data, out, run_id="x", **settings):
    """Returns the validation losses, and the log without its source."""
    settings = dict(steps=6, val_every=0, val_tokens=512) | settings
    assert trainer.run(toy_flags(data=data, out=out, run_id=run_id, **settings)) == 0
    log = out / f"{run_id}.txt"
    return list(val_losses(log).values()), log.read_text().partition("\n" + tg.LOG_RULE + "\n")[2]


def final_weights(out, run_id="x"):
    return tg.read_checkpoint(tg.find_checkpoint(out / run_id))["weights"]


@pytest.fixture(scope="module")
def stock_weights(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("stock")
    train(tg, data, out)
    return final_weights(out)


def test_the_page_works_through_four_edits():
    assert list(DOCUMENTED) == ["A z-loss", "A SwiGLU", "A new layer", "A new optimizer"]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_trains_and_takes_effect(name, data, stock_weights, tmp_path):
    fork = load_fork(tmp_path, EDITS[name])
    losses, log = train(fork, data, tmp_path)
    assert losses[-1] < losses[0] - 0.1 and "cut off" not in log
    assert ("not using the fused training loss" in log) == (name in ("A z-loss", "tanh cap", "head bias"))
    assert ("not using the fused validation loss" in log) == (name in ("tanh cap", "head bias"))
    weights = final_weights(tmp_path)
    assert not torch.equal(weights["blocks.0.mlp.down"], stock_weights["blocks.0.mlp.down"])
    start = fork.GPT(fork.Config(**fork.saved_settings(tg.find_checkpoint(tmp_path / "x"))))
    assert [key for key, before in start.named_parameters() if torch.equal(before, weights[key])] == []


@pytest.mark.parametrize(
    "names",
    [
        [*DOCUMENTED, "inserted layer", "skip into attention", "extension lr", "stage duration"],
        ["tanh cap", "head bias", "auxiliary loss", "nn.Linear", "last without value_embed", "layer without MLP"],
        ["last without bigram", "appended layer"],
    ],
    ids=lambda names: names[0],
)
def test_edits_train_compiled_as_they_do_eager(names, data, tmp_path):
    fork = load_fork(tmp_path, *(EDITS[name] for name in names))
    eager, _ = train(fork, data, tmp_path, "eager")
    compiled, log = train(fork, data, tmp_path, "compiled", compile=True)
    assert "compile=inductor" in log
    assert compiled == pytest.approx(eager, abs=2e-3)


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
    ([("Layer(attention=False),\n", "Layer(attention=False, value_embed=True),\n")], "lean", "sets value_embed"),
    ([("Layer(xsa=True),\n", 'Layer(xsa=True, reads="middle"),\n')], "record88", 'row 4 of LAYERS["record88"] reads'),
    ([("Layer(xsa=True),\n", 'Layer(xsa=True, save_as="x"),\n')], "record88", 'write ("x",)'),
    (last_row(LAST_ROW * 2), "record88", "MUDD in 2 rows"),
    ([("long_window=13, lr=1.0", "long_window=13, duration=2, lr=1.0")], "record88", "--extension-steps"),
    ([('Group("mlp.up", "muon"', 'Group("mlp.up", "lion"')], "record88", "add that to UPDATE_RULES"),
    ([('Group("smear.gate", "adam"', 'Group("smear.gate", "muon"')], "record88", "takes only matrices"),
    (NEW_LINEAR, "record88", LINEAR_GROUPS),
    (SWIGLU, "record88", 'Group("mlp.w1 mlp.w2", "muon"'),
]


@pytest.mark.parametrize(("edit", "layers", "words"), REFUSED, ids=[words[:20] for *_, words in REFUSED])
def test_an_edit_that_cannot_work_gets_one_line(edit, layers, words, data, tmp_path, monkeypatch, capsys):
    flags = toy_flags(data=data, out=tmp_path / "logs", layers=layers)
    assert words in refusal(load_fork(tmp_path, edit).main, monkeypatch, capsys, *flags)
    assert not (tmp_path / "logs").exists()


def test_warm_up_names_what_is_cut_off_from_the_loss(data, tmp_path):
    edit = [("        x0 = rms(e)\n", "        x0 = rms(e.detach())\n")]
    _, log = train(load_fork(tmp_path, edit), data, tmp_path, ngram=True, depth=2)
    assert "cut off from the loss, and will not learn: embed, smear.gate, smear.scale\n" in log


def test_dropout_is_off_in_validation(data, tmp_path, capsys):
    edit = [
        ("        return hidden @ self.down\n", "        return F.dropout(hidden, 0.5, self.training) @ self.down\n")
    ]
    losses, _ = train(load_fork(tmp_path, edit), data, tmp_path, depth=2)
    capsys.readouterr()
    evaluate.run([str(tmp_path / "x"), "--json", "--script", str(tmp_path / "fork.py")])
    assert round(json.loads(capsys.readouterr().out)[0]["val_loss"], 4) == losses[-1]


def test_the_tools_run_a_forks_checkpoint_only_through_the_fork(data, tmp_path, monkeypatch, capsys):
    trap = [after("GPT2_VOCAB = 50257\n", f"Path({str(tmp_path / 'executed')!r}).touch()\n")]
    losses, _ = train(load_fork(tmp_path, OTHERS["tanh cap"], trap), data, tmp_path, depth=2)
    (tmp_path / "executed").unlink()
    for tool in (evaluate, sample):
        message = refusal(tool.main, monkeypatch, capsys, tmp_path / "x")
        assert "squash)" in message and "--script" in message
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
