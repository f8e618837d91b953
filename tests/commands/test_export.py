"""A checkpoint as a transformers model."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from checkpoint_support import (
    example_arguments,
    examples,
    load,
    random_checkpoint,
    small_tokenizer,
    text_checkpoint,
    write_items,
)
from forks import after, load_fork
from support import ENV, ROOT, VOCAB, inputs_of, learnable_tokens, losses_of_every_id, refusal

import train_gpt as tg
from tools import export
from tools.hf import portable_source
from tools.hf.linear_modules import move_into_modules
from tools.inference import hellaswag

TOKENS = learnable_tokens(1, 80)
TOKENS[1:] %= VOCAB - 1  # one document, since only the trainer's attention stops at a start

# Run in a process of its own, where the project and the trainer's other packages cannot be imported.
WITHOUT_THE_PROJECT = """
import sys
for name in ("train_gpt", "looped_nanogpt", "tools", "looped_nanogpt_tools", "tiktoken", "tiktoken_ext", "triton"):
    sys.modules[name] = None
"""

LOGITS = """
import torch
from transformers import AutoModelForCausalLM

for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    torch.save(model(torch.load("tokens.pt")).logits[0], f"{folder}/logits.pt")
"""

HARNESS = """
del sys.modules["tiktoken"]  # the datasets library takes an entry there for the package itself
import functools
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager
# Listing the thousands of built-in tasks would take longer than all the rest.
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
sys.argv = {argv!r}
cli_evaluate()
"""


@torch.no_grad()
def trainers_logits(run, module=tg, **changes):
    plan = module.plan_step(run.config, run.config.steps)._replace(**changes)
    batch, ngram_rows = inputs_of(run, TOKENS, plan)
    states = run.model(batch, plan, run.model.tables(plan, ngram_rows))
    if not run.model.pointer:
        return run.model.logits(states)
    logits = run.model.logits(states).logsumexp(1, keepdim=True) - losses_of_every_id(run.model, states, batch)
    logits[:, run.config.vocab_size] = -1e4  # the gate
    return logits


def exported(path, out, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export.py", str(path), "--out", str(out), *map(str, flags)])
        assert export.main() == 0
    return out


@pytest.fixture(scope="module")
def from_pretrained(transformers):
    return lambda folder, **options: transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, **options
    )


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    """An exported folder, and the Trainer behind it."""
    folder = tmp_path_factory.mktemp("looped")
    path, run = random_checkpoint(folder, depth=3, loop_layers="1", set=["val_pointer_block=4"])
    return exported(path, folder / "model"), run


@pytest.fixture
def documented(tmp_path, monkeypatch):
    """A folder in which the export of docs/using.md has been made."""
    text_checkpoint(tmp_path / "logs", small_tokenizer()).parent.rename(tmp_path / "logs" / "RUN")
    monkeypatch.chdir(tmp_path)
    export.run(example_arguments("python tools/export.py"))
    return tmp_path


def run_elsewhere(folder, code, *args):
    """Returns what the code has printed."""
    offline = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, "-I", "-c", WITHOUT_THE_PROJECT + code, *args]
    done = subprocess.run(command, cwd=folder, env=ENV | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_without_the_project_it_has_the_trainers_logits(documented):
    """In one process, since that is slow to start."""
    folder = documented
    expected = {}
    for preset in ("record88", "record92", "recurrent"):
        path, run = random_checkpoint(folder / preset, preset=[preset])
        expected[f"{preset}/model"] = trainers_logits(run)
        exported(path, folder / preset / "model")

    # Its folder has the same name as the others, and its constants are no parameters.
    constants = "        self.gain = torch.tensor(1.5)\n"
    constants += '        self.register_buffer("shift", torch.full((dim,), 0.1), persistent=False)\n'
    edit = [
        after("        self.up = matrix(hidden_dim, dim)\n", constants),
        ("        return hidden @ self.down\n", "        return self.gain * hidden @ self.down + self.shift\n"),
    ]
    fork = load_fork(folder, edit)
    path, run = random_checkpoint(folder / "fork", trainer=fork, depth=2)
    expected["fork/model"] = trainers_logits(run, fork)
    exported(path, folder / "fork" / "model", "--script", folder / "fork.py")

    torch.save(torch.tensor(TOKENS[None, :-1]), folder / "tokens.pt")
    output = run_elsewhere(folder, LOGITS + examples("python")[0], *expected)
    for name, logits in expected.items():
        torch.testing.assert_close(torch.load(folder / name / "logits.pt"), logits, atol=1e-4, rtol=0)
    assert output.startswith(("['The court", '["The court'))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="lm_eval is not installed")
def test_without_the_project_the_harness_scores_it(documented):
    folder = documented
    write_items(folder / "hellaswag_val.jsonl", 12)
    (folder / "tasks").mkdir()
    (folder / "tasks" / "swag.yaml").write_text(*examples("yaml"))
    argv = ["lm_eval", *example_arguments("lm_eval"), "--log_samples", "--output_path", "scores"]
    run_elsewhere(folder, HARNESS.format(argv=argv))

    trained = load(folder / "logs" / "RUN")
    encode = trained.tokenizer().encode_ordinary
    (samples,) = folder.glob("scores/*/samples_*.jsonl")
    rows = [json.loads(line) for line in samples.read_bytes().splitlines()]
    assert len(rows) == 12
    for row in rows:
        context = [0, *encode(row["doc"]["ctx"])]
        for ending, (likelihood, _) in zip(row["doc"]["endings"], row["filtered_resps"], strict=True):
            loss = trained.losses([context + encode(" " + ending)], skip=len(context) - 1).sum().item()
            assert float(likelihood) == pytest.approx(-loss, abs=1e-3)
    ours = hellaswag.score(trained, hellaswag.read_items(folder / "hellaswag_val.jsonl"))
    assert sum(row["acc"] for row in rows) / 12 == ours["hellaswag_by_total"]


def test_padding_on_either_side_changes_no_logit_and_no_loss(looped, from_pretrained):
    model = from_pretrained(looped[0])
    expected = trainers_logits(looped[1])[:20]
    text = torch.tensor(TOKENS[:20])
    ids = torch.full((3, 24), 5)
    mask = torch.zeros_like(ids)
    for row, place in enumerate((slice(0, 20), slice(4, 24))):  # the third row is all padding
        ids[row, place] = text
        mask[row, place] = 1
    output = model(ids, attention_mask=mask, labels=ids)
    torch.testing.assert_close(output.logits[mask.bool()], expected.repeat(2, 1), atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(expected[:-1], text[1:]))
    output.loss.backward()
    assert all(
        parameter.grad.any() for parameter in (model.gpt.lm_head.weight, model.gpt.ngram.table, model.gpt.loop.gate)
    )


def test_a_long_text_takes_no_scores_of_every_pair(looped, from_pretrained, monkeypatch):
    attend, keys = torch.nn.functional.scaled_dot_product_attention, []

    def counting(q, k, *args, **options):
        keys.append(k.shape[-2])
        return attend(q, k, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    from_pretrained(looped[0])(torch.ones(1, 500, dtype=torch.long))
    assert 0 < max(keys) < 250


def test_a_start_before_the_tokenizers_own_costs_nothing(documented, from_pretrained):
    """That is how lm-eval asks for a perplexity."""
    model = from_pretrained(documented / "exported")
    text = [0, 17, 40, 5, 99]

    def nats(ids):
        logits = model(torch.tensor([ids[:-1]])).logits[0]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum").item()

    expected = load(documented / "logs" / "RUN").losses([text]).sum().item()
    assert [nats(text), nats([0, *text])] == pytest.approx([expected, expected], abs=1e-3)


def test_a_killed_export_leaves_nothing_hidden(tmp_path):
    path, _ = random_checkpoint(tmp_path, depth=2)
    (tmp_path / "out" / ".export-of-a-sigkill").mkdir(parents=True)
    stop = "import os; from tools import export; export._write_weights = lambda *_: os.kill(os.getpid(), 15)"
    line = [sys.executable, "-c", f"{stop}; export.main()", path, "--out", tmp_path / "out"]
    assert subprocess.run(line, cwd=ROOT, env=ENV).returncode == 128 + 15
    assert not list((tmp_path / "out").iterdir())


def test_the_passes_are_a_config_value_that_is_saved(looped, from_pretrained, tmp_path):
    ids = torch.tensor(TOKENS[None, :-1])
    from_pretrained(looped[0], loop_passes=5).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    torch.testing.assert_close(model(ids).logits[0], trainers_logits(looped[1], loop_passes=5), atol=1e-4, rtol=0)
    model.config.loop_passes = 1
    torch.testing.assert_close(model(ids).logits[0], trainers_logits(looped[1], loop_passes=1), atol=1e-4, rtol=0)
    model.config.loop_passes = 0
    with pytest.raises(ValueError, match="loop_passes is 0"):
        model(ids)


@pytest.mark.parametrize("how", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}])
def test_generate_is_the_same_with_the_cache(how, looped, from_pretrained):
    model = from_pretrained(looped[0])
    ids = torch.tensor([[127, 1, 2, 3, 4, 5], [127, 127, 127, 127, 7, 8]])
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]])
    lengths = []
    model.gpt.blocks[0].register_forward_hook(lambda block, args, x: lengths.append(len(x)))

    def generate(**options):
        torch.manual_seed(0)
        return model.generate(ids, attention_mask=mask, min_new_tokens=8, max_new_tokens=8, **how, **options)

    plain = generate(use_cache=False)
    assert lengths[-1] > 12
    del lengths[:]
    assert torch.equal(generate(), plain)
    rows = 2 * how.get("num_return_sequences", 1) * how.get("num_beams", 1)
    assert lengths[-8] > rows and lengths[-7:] == [rows] * 7  # one pass for the prompts, and one for each later token
    if not how:
        assert torch.equal(model.generate(ids[1:, 3:], min_new_tokens=8, max_new_tokens=8)[0], plain[1, 3:])


def test_bfloat16_and_shards_keep_the_trainers_weights(tmp_path, from_pretrained, monkeypatch):
    path, _ = random_checkpoint(tmp_path, preset=["record92"], depth=4, precision="bf16", loop_gate="token")
    monkeypatch.setattr(export, "_SHARD_BYTES", 10_000)  # less than the n-gram table
    folder = exported(path, tmp_path / "model")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert list(files.values()).count(files["gpt.ngram.table"]) == 1

    ids = torch.tensor(TOKENS[None, :-1])
    with torch.no_grad():
        expected = load(path).model
        move_into_modules(expected)
        for model in (from_pretrained(folder), from_pretrained(folder, dtype=torch.float32).bfloat16()):
            torch.testing.assert_close(model.gpt.state_dict(), expected.state_dict(), atol=0, rtol=0)
            assert model(ids).logits.isfinite().all()
    assert {parameter.dtype for parameter in expected.parameters()} == {torch.bfloat16, torch.float32}


def test_gpt2s_tokenizer_and_classes_are_exported_and_padding_is_never_generated(
    text_run, tmp_path, transformers, from_pretrained, monkeypatch
):
    folder = exported(text_run, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    text = " Héllo , it's  <|endoftext|>\n\n大きさ 1234"
    ids = tokenizer(text, split_special_tokens=True).input_ids
    assert tokenizer("The" + tokenizer.eos_token).input_ids == [50256, 464, 50256]
    assert ids == [50256, *tg.load_tokenizer().encode_ordinary(text)]
    assert tokenizer.decode(ids[1:]) == text
    assert str(text_run.parent) not in (folder / "config.json").read_text()

    expected_loss = load(text_run).losses([ids]).mean().item()
    model = from_pretrained(folder)
    monkeypatch.setattr(sys.modules[type(model.gpt).__module__], "load_tokenizer", pytest.fail)
    document = torch.tensor([ids])
    assert model(document, labels=document).loss.item() == pytest.approx(expected_loss, abs=1e-4)

    scores = model.generate(torch.tensor([ids]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    assert scores.scores[0][0].isfinite().nonzero()[:, 0].tolist() == list(range(50257))


def test_no_file_is_overwritten_and_a_failure_leaves_none(tmp_path, monkeypatch, capsys):
    path, _ = random_checkpoint(tmp_path, depth=2)
    out = tmp_path / "out"
    out.mkdir()
    for name in ("train_gpt.py", "config.json", "model-00001-of-00002.safetensors"):
        (out / name).write_text("mine")
        assert f"{name} exists" in refusal(export.main, monkeypatch, capsys, path, "--out", out)
        assert os.listdir(out) == [name]
        (out / name).rename(out / "README.md")
        assert (out / "README.md").read_text() == "mine"
        (out / "README.md").unlink()
    assert "is a file" in refusal(export.main, monkeypatch, capsys, path, "--out", path)

    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    (out / "README.md").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", full_disk)
        assert "No space left" in refusal(export.main, patch, capsys, path, "--out", out)
    assert os.listdir(out) == ["README.md"]
    assert (exported(path, out) / "README.md").read_text() == "mine"

    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "pip install safetensors" in refusal(export.main, monkeypatch, capsys, path, "--out", tmp_path / "other")


def test_transformers_asks_for_no_package_that_only_training_needs(tmp_path, transformers):
    """From the hub it checks the imports of every file, even those inside functions."""
    source = tg.own_source() + "\n\ndef watch():\n    from absent import (\n        Writer,\n    )  # a remark\n"
    for name, text in portable_source.source_files(source).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        packages = set(transformers.dynamic_module_utils.get_imports(tmp_path / name)) - sys.stdlib_module_names
        assert packages <= {"torch", "numpy", "transformers", "huggingface_hub", "tqdm"}  # transformers needs all
