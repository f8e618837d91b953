"""What the tests share: small data, and ways to run the real commands."""

import importlib
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import train_gpt as tg
from looped_nanogpt.run.settings import make_config

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="other people's data is not part of the project")
CPU = torch.device("cpu")
ENV = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),  # a fork finds the package
}
NO_LOG = SimpleNamespace(line=lambda text: None)


class Build:
    """A script and the package above it, as one namespace. Of two equal names, it gives the script's.

    It is only for reading. To patch a name, aim at `script` or at a module of `package`.
    """

    def __init__(self):
        """Of the script that is now `train_gpt`."""
        self.script = sys.modules["train_gpt"]
        root = importlib.import_module("looped_nanogpt")
        names = [found.name for found in pkgutil.walk_packages(root.__path__, "looped_nanogpt.")]
        self.package = {name: importlib.import_module(name) for name in ("looped_nanogpt", *names)}

    def __getattr__(self, name):
        for module in (self.script, *self.package.values()):
            if name in vars(module):
                return vars(module)[name]
        raise AttributeError(name)


STOCK = Build()


def patch_everywhere(monkeypatch, name, value):
    """Replace a name in the script and the package: where it is defined, and in each module that has imported it."""
    original = getattr(STOCK, name)
    for module in (STOCK.script, *STOCK.package.values()):
        if name in vars(module) and vars(module)[name] is original:
            monkeypatch.setattr(module, name, value)


VOCAB = 128
TOY = dict(
    vocab_size=VOCAB, heads=2, head_dim=8, bigram_dim=8, sign_rows=16, steps=12,
    step_tokens=256, window_unit=2, val_tokens=1000, val_micro_tokens=256, val_every=4, device="cpu", precision="fp32",
)  # fmt: skip
LOOPED_88 = dict(preset=["record88"], loop_passes=2)


class OffTheCpu(torch.Tensor):
    """`x.as_subclass(OffTheCpu)` takes the branches that are written for a GPU."""

    is_cpu = False


class DenseExperts(tg.Kernels):
    """Takes the branch of Kernels.experts in which every expert computes every token."""

    def experts(self, experts, x, choice):
        return super().experts(experts, x.as_subclass(OffTheCpu), choice).as_subclass(torch.Tensor)


def toy_settings(**settings):
    """TOY, with small tables of the kind that these settings have."""
    named = f"{settings.get('preset')} {settings.get('set')}"
    recipes = [name for name in re.findall(r"(?<![=\w])\w+", named) if name in tg.RECIPES]
    bigram = "table=bigram" in named or (recipes[-1:] == ["record88"] and "table=ngram" not in named)
    table = {"bigram_rows": 251} if bigram else {"ngram_rows": 1000}
    presets = settings.get("preset", [])
    size = {} if presets else {"preset": ["tiny"]}  # with any other preset, that is a CPU's default
    return TOY | table | {"compile": False} | size | settings


def toy_config(**settings):
    return make_config(toy_settings(**settings))


def config_88(**settings):
    """Record 88 with the loop: the model with the fewest other parts, and no n-gram rows to fetch."""
    return toy_config(**LOOPED_88 | settings)


def config_of(line):
    """The settings of a command line, on a CPU, and at the tiny size unless it names another."""
    flags = ["--device", "cpu", "--preset", "tiny", *shlex.split(line)]
    return make_config(vars(tg.training_parser().parse_args(flags)))


def toy_flags(**settings):
    """The flags of a run that takes a second or two."""
    flags = []
    for name, value in toy_settings(**settings).items():
        if isinstance(value, bool):
            flags.append(tg.flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            flags += [word for item in value for word in (tg.flag(name), item)]
        else:
            flags += [tg.flag(name), *map(str, value if isinstance(value, tuple) else [value])]
    return flags


def write_shard(path, tokens, magic=20240520, version=1):
    """Written from the format's description, so that it checks the product's reader and writer."""
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, "<u2").tobytes())
    return path


def learnable_tokens(seed, count, vocab=VOCAB):
    random = np.random.RandomState(seed)
    tokens = random.randint(vocab - 1, size=count)
    for i in np.flatnonzero(random.rand(count) < 0.8):
        tokens[i] = (5 * tokens[i - 1] + 3) % min(vocab - 1, 127)
    tokens[random.rand(count) < 0.04] = vocab - 1
    return tokens


def write_data(folder, vocab=VOCAB, count=6000):
    folder.mkdir(exist_ok=True)
    for seed, name in enumerate(("toy_val_0", "toy_train_1", "toy_train_2", "toy_train_3")):
        write_shard(folder / f"{name}.bin", learnable_tokens(seed, count, vocab))
    return folder


GREETINGS = ["Guten Morgen , liebe Sorgen", "Доброе утро , страна", "καλημέρα κόσμε", "bonjour tout le monde"]


def multilingual_shards(folder):
    """With a tokenizer of 119,547 ids, from the hub."""
    (folder / "text.jsonl").write_text("".join(f'{{"text": "{GREETINGS[i % 4]} {i}"}}\n' for i in range(1000)), "utf-8")
    tokenizer = "--tokenizer", "google-bert/bert-base-multilingual-cased", "--document-start", "[CLS]"
    run("data/prepare.py", folder / "text.jsonl", *tokenizer, "--out", folder / "shards")
    return folder / "shards"


def command(script, *args, ranks=None, torchrun=()):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *([*launcher, *torchrun] if ranks else []), str(ROOT / script), *map(str, args)]


def run(script, *args, ranks=None, status=0, env=None, **options):
    done = subprocess.run(
        command(script, *args, ranks=ranks),
        capture_output=True,
        text=True,
        env=ENV | (env or {}),
        timeout=540,
        **options,
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def refusal(main, monkeypatch, capsys, *args):
    """Call a command's entry point in this process, expect it to refuse, and return its one line."""
    monkeypatch.setattr(sys, "argv", ["command", *map(str, args)])
    assert main() == 1
    errors = capsys.readouterr().err
    assert errors.splitlines()[-1].startswith("error: ")
    return errors.splitlines()[-1]


def val_losses(log):
    found = re.findall(r"^step:(\d+)/\d+ val_loss:(\S+)", log.read_text(), re.MULTILINE)
    return {int(step): float(loss) for step, loss in found}


def trainer_of(config, kernels=None, module=STOCK):
    """One rank's trainer, with made-up prefixes. `module` may be a fork, from load_fork."""
    kernels = kernels or module.FastKernels(CPU)
    return module.FastTrainer(config, module.World(kernels.device), kernels, np.arange(config.padded_vocab) // 2 - 1)


def opened_trainer(config, kernels=None, spread=0.2, module=STOCK):
    """A trainer in which every gate, table and zero-initialised matrix has been moved off its start."""
    trainer = trainer_of(config, kernels, module)
    for name, parameter in trainer.model.named_parameters():
        noise = np.random.RandomState(sum(name.encode())).standard_normal(parameter.shape)
        parameter.data += spread * torch.tensor(noise).to(parameter)
    return trainer


def batch_of(trainer, tokens, plan, training=False):
    return trainer.loader.work([tg.unpacked(trainer.config, tokens)], plan, training).batches[0]


def inputs_of(trainer, tokens, plan, training=False):
    """The batch of these tokens, and the rows of the n-gram table that it reads, if there is such a table."""
    work = trainer.loader.work([tg.unpacked(trainer.config, tokens)], plan, training)
    return work.batches[0], trainer.optimizer.fetch_rows(work)


def final_states(trainer, tokens):
    """The model's states, with the plan of the last validation."""
    plan = tg.plan_step(trainer.config, trainer.config.steps)
    batch, ngram_rows = inputs_of(trainer, tokens, plan)
    return trainer.model(batch, plan, trainer.model.tables(plan, ngram_rows))


@torch.no_grad()
def losses_of_every_id(model, states, batch):
    """(T, V): the validation loss that each position would have, were each id its next token."""
    (targets,), columns = batch.targets, []
    for token in range(model.config.padded_vocab):
        copy_inputs = batch.copy_inputs._replace(next_tokens=torch.full_like(batch.copy_inputs.next_tokens, token))
        copy_mass = model.pointer(states, copy_inputs, model.kernels)
        supposed = targets._replace(ids=torch.full_like(targets.ids, token), copy_mass=copy_mass)
        columns.append(model.val_losses(states, supposed))
    return torch.stack(columns, 1)


def take_steps(trainer, steps, module=STOCK):
    """Train on the trainer's own data. Returns the losses."""
    plans = [module.plan_step(trainer.config, step) for step in steps]
    return [trainer.step(work, plan) for plan, work, _ in trainer.loader.training(plans, module.Position())]


def loss_inputs(rows, vocab, width):
    torch.manual_seed(0)
    ids, weights = torch.randint(vocab, (rows, width)), torch.rand(rows, width)
    ids[0], weights[1, 1:], ids[2, 0] = 5, 0, vocab - 1  # repeated targets, absent ones, and the last column
    logits = 15 * torch.randn(rows, vocab)
    logits[3, :2] = torch.tensor([500.0, -500.0])
    return logits, ids, weights


def example(page):
    """The arguments of each command in the first shell block of a page of the manual."""
    block = (ROOT / "docs" / page).read_text().partition("```sh\n")[2].partition("```")[0]
    return [shlex.split(line, comments=True)[2:] for line in block.splitlines()]
