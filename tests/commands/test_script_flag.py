"""--script: each tool runs on the fork that it is given, or says why it cannot."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_support import random_checkpoint, small_tokenizer, with_entries
from experiment_support import compared
from forks import after, load_fork, write_fork
from support import ROOT, VOCAB, learnable_tokens, refusal, run, toy_flags, val_losses, write_data, write_shard

import train_gpt as tg
from data import tasks
from looped_nanogpt.run.checkpoints import read_checkpoint
from tools import bench, evaluate, export, sample, score_sweep, sweep, upgrade

LATE_TEMPERATURE = [
    after(
        "            q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # (H, tokens, D)\n",
        "            q = torch.cat((q[:, :256], -4 * q[:, 256:]), 1)\n",
    )
]
BUFFER = [
    after("        self.up = matrix(hidden_dim, dim)\n", '        self.register_buffer("shift", torch.zeros(dim))\n'),
    ("        return hidden @ self.down\n", "        return hidden @ self.down + self.shift\n"),
]
COMMANDS = [
    (sample, ["x.pt"]),
    (evaluate, ["x.pt"]),
    (export, ["x.pt", "--out", "exported"]),
    (upgrade, ["x.pt", "new.pt"]),
    (score_sweep, ["s", "--base", "a"]),
    (bench, []),
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def call(monkeypatch, capsys):
    """Calls a tool's main in this process, and returns what it has printed."""

    def printed(tool, *args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["command", *map(str, args)])
        status = tool.main()
        output = capsys.readouterr()
        assert status == 0, output.err
        return output

    return printed


def renamed(old, new, name="fork.py"):
    Path(name).write_text(tg.own_source().replace(old, new))
    return name


@pytest.mark.parametrize(("tool", "args"), COMMANDS)
def test_a_fork_that_lacks_a_name_stops_a_tool_and_leaves_the_stock_modules(tool, args, monkeypatch, capsys):
    fork = renamed("model_signature", "signature_of")
    assert "'model_signature'" in refusal(tool.main, monkeypatch, capsys, *args, "--script", fork)
    assert sys.modules["train_gpt"] is tg and sys.modules[tool.__name__] is tool


@pytest.mark.parametrize(("tool", "args"), COMMANDS)
def test_a_tool_that_was_imported_with_another_script_refuses(tool, args, tmp_path):
    with pytest.raises(tg.UsageError, match="this tool was imported with .*train_gpt.py"):
        tool.run([*args, "--script", str(write_fork(tmp_path))])


def test_another_interface_and_a_name_that_only_a_tool_uses_are_named(tmp_path, monkeypatch, capsys):
    path, _ = random_checkpoint(tmp_path, depth=2)
    fork = renamed("INTERFACE = 1", "INTERFACE = 0")
    (line,) = run("tools/sample.py", path, f"--script={fork}", status=1).stderr.splitlines()
    assert "INTERFACE = 0" in line
    fork = renamed("def guarded(", "def protected(", "other.py")
    assert "'guarded'" in refusal(sample.main, monkeypatch, capsys, path, "--script", fork)


@pytest.mark.parametrize("command", ["tools/node/launch.py", "tools/sweep.py", "data/prepare.py"])
def test_an_edit_of_the_checkouts_own_script_stops_the_other_commands_in_one_line(command, tmp_path):
    for folder in ("looped_nanogpt", "tools", "data"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("*.bin", "__pycache__"))
    renamed("stage_starts", "first_steps", "train_gpt.py")
    (line,) = run(tmp_path / command, "--help", status=1).stderr.splitlines()
    assert "'stage_starts'" in line


@pytest.mark.parametrize(("tool", "args"), [(sample, []), (export, ["--out", "exported"])])
def test_an_edit_of_the_pointer_that_would_be_bypassed_is_refused(tool, args, tmp_path, monkeypatch, capsys):
    edit = [("        return torch.cat(masses)\n", "        return torch.cat(masses) / 2\n")]
    path, _ = random_checkpoint(tmp_path, trainer=load_fork(tmp_path, edit), depth=2)
    assert "Kernels.copy_mass" in refusal(tool.main, monkeypatch, capsys, path, *args, "--script", "fork.py")


def test_the_benchmark_times_the_fork(call):
    field = "    smear: bool = setting("
    fork = renamed(field, '    z_loss: float = setting(0.0, "an idea", least=0)\n' + field)
    printed = call(bench, *toy_flags(depth=2), "--script", fork, "--z-loss", 0.5, "--pairs", 1, "--json")
    assert json.loads(printed.out)["settings"]["z_loss"] == 0.5


def test_rank_0s_buffers_are_scored_and_exported(tmp_path, call, transformers, monkeypatch, capsys):
    data = write_data(tmp_path / "data")
    write_shard(data / "toy_val_0.bin", learnable_tokens(1, 101) % (VOCAB - 1))  # one document
    path, _ = random_checkpoint(tmp_path, trainer=load_fork(tmp_path, BUFFER), depth=2, data=str(data), val_tokens=100)
    (zeros,) = read_checkpoint(path)["buffers"]
    moved = {name: torch.linspace(-2, 2, len(buffer)) for name, buffer in zeros.items()}

    def score(*by_rank):
        with_entries(path, buffers=list(by_rank))
        return json.loads(call(evaluate, path, "--script", "fork.py", "--json").out)[0]["val_loss"]

    unmoved = score(zeros, moved)
    expected = score(moved, zeros)
    assert abs(expected - unmoved) > 1e-2
    assert "mlp.shift" in refusal(evaluate.main, monkeypatch, capsys, path)  # at zero, it is the stock model

    call(export, path, "--script", "fork.py", "--out", "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    assert all(torch.equal(model.gpt.get_buffer(name), buffer) for name, buffer in moved.items())
    tokens = torch.tensor(tg.open_shard(data / "toy_val_0.bin")[None, :101].astype(int))
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(expected, abs=1e-4)


def test_an_attention_that_changes_late_counts_in_sampling_and_in_an_export(
    tmp_path, call, transformers, monkeypatch, capsys
):
    tokenizer = small_tokenizer()
    settings = dict(vocab_size=tokenizer.get_vocab_size(), document_start=0, depth=3, windows=(3, 9), spread=0.5)
    path, _ = random_checkpoint(tmp_path, trainer=load_fork(tmp_path, LATE_TEMPERATURE), **settings)
    with_entries(path, tokenizer=tokenizer.to_str())
    prompt = "".join(chr(ord("0") + token % 10) for token in learnable_tokens(1, 300))
    ids = torch.tensor([[0, *tokenizer.encode(prompt).ids]])
    assert ids.shape[1] > 256

    flags = path, "--prompt", prompt, "--tokens", 8, "--temperature", 0
    assert "pass --script" in refusal(sample.main, monkeypatch, capsys, *flags)
    stock = call(sample, *flags, "--script", tg.__file__)
    forked = call(sample, *flags, "--script", "fork.py")
    assert "differs from that of" in stock.err
    assert forked.err.startswith("not using the KV cache (Kernels.attention has changed)")
    assert forked.out != stock.out

    call(export, path, "--script", "fork.py", "--out", "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    options = dict(max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    with pytest.warns(UserWarning, match="Kernels.attention has changed"):
        generated = model.generate(ids, **options)
    plain = model(generated.sequences[:, :-1]).logits[0, ids.shape[1] - 1 :]
    torch.testing.assert_close(torch.cat(generated.logits), plain, atol=1e-4, rtol=0)
    assert tokenizer.decode(generated.sequences[0].tolist()) + "\n" == forked.out


def test_a_swept_fork_finds_the_package_and_is_scored_as_itself(tmp_path, call, monkeypatch, capsys):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sweep, "plot", lambda *_: None)
    call(tasks, "addition", "--numbers", "2", "--tokens", 9000, "--out", "task")
    fork = write_fork(tmp_path, [("        return hidden @ self.down\n", "        return 2 * hidden @ self.down\n")])
    flags = toy_flags(data="task", depth=2, steps=4, checkpoint_at_end=True, preset="record88")
    call(
        sweep,
        "--out",
        "s",
        "--seeds",
        1,
        "--variant",
        "a=",
        "--script",
        fork,
        "--",
        *flags,
        *tasks.TASKS["addition"].trainer_flags,
    )
    assert "\n# ==== looped_nanogpt/" in Path("s/a/seed1.txt").read_text()

    scoring = "s", "--base", "a", "--longer", "3-3", "--loop-passes", 2
    assert "pass --script" in refusal(score_sweep.main, monkeypatch, capsys, *scoring)
    call(score_sweep, *scoring, "--script", fork)
    assert "seed1" in Path("s/accuracy.json").read_text()


def test_a_lone_runs_model_is_scored_and_exported_and_its_log_compares(data, call, capsys):
    assert tg.run(toy_flags(data=data, depth=2, steps=4, out=".", run_id="x")) == 0
    (scored,) = json.loads(call(evaluate, "x", "--data", data, "--json").out)
    assert scored["val_loss"] == pytest.approx(val_losses(Path("x.txt"))[4], abs=1e-4)
    call(export, "x", "--out", "exported")
    assert not list(Path("exported").rglob("looped_nanogpt*"))

    (group,) = compared(capsys, "x.txt")[0]["groups"]
    assert group["runs"][0]["final_val_loss"] == val_losses(Path("x.txt"))[4]
    assert "resume" not in call(upgrade, "x", "--source", "source").out
    assert [path.read_bytes() for path in Path("source").iterdir()] == [(ROOT / "train_gpt.py").read_bytes()]
