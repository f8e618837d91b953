"""Edited copies of train_gpt.py: the edits of docs/forking.md, and others that people make."""

import contextlib
import importlib.util
import re
import sys

from support import ROOT, STOCK, Build

PAGE = (ROOT / "docs" / "forking.md").read_text()


def documented_edits():
    """Title -> (before, after) pairs, from the page's diffs."""
    edits = {}
    for section in PAGE.split("\n## ")[1:]:
        hunks = [hunk.splitlines(True) for hunk in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)]
        sides = [["".join(line[1:] for line in hunk if line[0] != other) for other in "+-"] for hunk in hunks]
        if sides:
            edits[section.partition("\n")[0]] = sides
    return edits


def after(anchor, addition):
    return anchor, anchor + addition


LAST_ROW = '    Layer(window="long", key_shift=True, value_embed=True, xsa=True, reads="middle", mudd=True),\n'
LAST_ROWS = 'reads="middle", save_as=("late",)),\n'


def last_row(rows):
    """Of LAYERS_88."""
    return [(LAST_ROWS + LAST_ROW, LAST_ROWS + rows)]


NEW_LINEAR = [
    after("        self.up = matrix(hidden_dim, dim)\n", "        self.mix_in = nn.Linear(dim, dim)\n"),
    ("kernels.linear(rms(x), self.up)  # (T", "kernels.linear(self.mix_in(rms(x)), self.up)  # (T"),
]
LINEAR_GROUPS = (
    '"new_matrices": Group("mlp.mix_in.weight", "muon", betas=(0, 0.9), wd_mul=1), '
    '"new_others": Group("mlp.mix_in.bias", "adam", betas=(0.9, 0.95)),'
)

DOCUMENTED = documented_edits()
SOFTMAX_CHANGES = "A cap on attention's scores", "Learned sinks"
OTHERS = {
    "inserted layer": last_row("    Layer(),\n" + LAST_ROW),
    "appended layer": last_row(LAST_ROW + "    Layer(),\n"),
    "last without value_embed": last_row(LAST_ROW.replace("value_embed=True, ", "")),
    "last without bigram": last_row(LAST_ROW.replace("xsa=True", "bigram=False, xsa=True")),
    "last without MUDD": last_row(LAST_ROW.replace(", mudd=True", "")),
    "skip into attention": [("    Layer(xsa=True),\n", '    Layer(xsa=True, skip_from="early"),\n')],
    "layer without MLP": [("    Layer(xsa=True),\n", "    Layer(xsa=True, mlp=False),\n")],
    "extension lr": [("long_window=13, lr=1.0", "long_window=13, lr=9.0")],
    "stage duration": [("long_window=3, lr=1.0,", "long_window=3, lr=1.0, duration=3,")],
    "tanh cap": [("torch.sigmoid((logits + CAP_SHIFT) / CAP_WIDTH)", "torch.tanh(logits / 15)")],
    "auxiliary loss": [
        (
            "        loss = states.new_zeros((), dtype=torch.float32)\n",
            "        loss = 0.01 * states.float().abs().sum()\n",
        )
    ],
    "head bias": [
        after("  # the LM head\n", "            self.head_bias = constant(0, config.padded_vocab)\n"),
        ("raw_logits = F.linear(states, head)", "raw_logits = F.linear(states, head, self.head_bias)"),
        after("    # Scalars\n", '    "bias": Group("head_bias", "adam", betas=(0.9, 0.95), lr_mul=50),\n'),
    ],
    "nn.Linear": [*NEW_LINEAR, after("    # Scalars\n", f"    {LINEAR_GROUPS}\n")],
}
EDITS = DOCUMENTED | OTHERS

# A bias that evens out the experts' load, and a count of the tokens that the model has been trained on.
BUFFERS = [
    after(
        "        self.router = normal(count, dim, std=0.01)\n",
        '        self.register_buffer("bias", torch.zeros(count))\n',
    ),
    (
        "        return routing.argmax(1)\n",
        "        choice = (routing + self.bias).argmax(1)\n"
        "        if self.training:\n"
        "            load = F.one_hot(choice, len(self.bias)).float().mean(0)\n"
        "            self.bias += 0.1 * (load.mean() - load)\n"
        "        return choice\n",
    ),
    after(
        "        self.layers = layer_table(config)\n",
        '        self.register_buffer("tokens_seen", torch.tensor(0))\n',
    ),
    after(
        "        tables = self.tables(plan, ngram_rows)\n",
        "        self.tokens_seen += len(batch.position)\n",
    ),
]


def write_fork(folder, *edits):
    source = (ROOT / "train_gpt.py").read_text()
    for old, new in (hunk for edit in edits for hunk in edit):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = folder / "fork.py"
    path.write_text(source)
    return path


def _take_out_modules():
    """The script and the package leave sys.modules."""
    names = [name for name in sys.modules if name.partition(".")[0] in ("train_gpt", "looped_nanogpt")]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def _in_place_of_stock(modules):
    stock = _take_out_modules()
    sys.modules.update(modules)
    try:
        yield
    finally:
        _take_out_modules()
        sys.modules.update(stock)


class Fork(Build):
    """An edited script, with a copy of the package that is built on it. `full_run` trains it as a command would."""

    def __init__(self, path):
        # Type hints, inspect and torch.compile find a module by its name, so each keeps one of its own in sys.modules.
        name = f"fork_{len(sys.modules)}"
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        with _in_place_of_stock({"train_gpt": script}):
            super().__init__()
        for module in self.package.values():
            module.__name__ = f"{name}_{module.__name__}"
            sys.modules[module.__name__] = module
            if hasattr(module, "register_operators"):  # a process has one of each name, and no fork changes them
                module.register_operators = STOCK.register_operators

    def bound(self):
        """Within this block, an import of the script or of the package gives the fork's."""
        return _in_place_of_stock({"train_gpt": self.script, **self.package})

    def main(self):
        with self.bound():
            return self.script.main()


def load_fork(folder, *edits):
    return Fork(write_fork(folder, *edits))
