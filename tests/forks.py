"""Edited copies of train_gpt.py: the edits of docs/forking.md, and others that people make."""

import importlib.util
import re
import sys

from support import ROOT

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
        ("softcap(F.linear(states, head),", "softcap(F.linear(states, head, self.head_bias),"),
        after("    # Scalars\n", '    "bias": Group("head_bias", "adam", betas=(0.9, 0.95), lr_mul=50),\n'),
    ],
    "nn.Linear": [*NEW_LINEAR, after("    # Scalars\n", f"    {LINEAR_GROUPS}\n")],
}
EDITS = DOCUMENTED | OTHERS


def write_fork(folder, *edits):
    source = (ROOT / "train_gpt.py").read_text()
    for old, new in (hunk for edit in edits for hunk in edit):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = folder / "fork.py"
    path.write_text(source)
    return path


def load_fork(folder, *edits):
    spec = importlib.util.spec_from_file_location(f"fork_{folder.name}_{len(sys.modules)}", write_fork(folder, *edits))
    sys.modules[spec.name] = fork = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fork)
    return fork
