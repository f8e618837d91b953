"""The checks can fail: each of these bugs, planted in a copy of the trainer, is caught."""

import shutil

import pytest
from emulated import run_check
from support import ROOT

RECORD88 = "--preset record88 --depth 2 --no-compile --steps 6"
RECORD92 = "--preset record92 --depth 2 --no-compile --steps 6"

# The edit; the flags and check.py's options; and what it then says.
BUGS = {
    "a wrong sign in the Triton MLP's backward": (
        ("product * 2 * tl.sqrt(", "product * -2 * tl.sqrt("),
        (RECORD88,),
        "FAILED: not using the Triton MLP",
    ),
    "Muon's rate baked into its graph": (
        ("(plan)), apply, bank", "(plan)), lambda x: apply(x[:1].fill_(plan.lr)._base), bank"),
        (RECORD88,),
        "FAILED: update_norm/",
    ),
    "document boundaries left stale in a graph": (
        (
            "if isinstance(pair[0], Tensor)]",
            "if isinstance(pair[0], Tensor) and pair[1] is not getattr(inputs[0], 'cu_seqlens', 0)]",
        ),
        (RECORD88, "--exact"),
        "FAILED: train_loss differs",
    ),
    "no wait for the n-gram rows": (
        ("            finish()\n        wait([transfer])\n", "            finish()\n"),
        (RECORD92, "--ranks", 2),
        "non-finite",
    ),
    "no wait for the loader's uploads": (
        ("        computing.wait_stream(uploading)\n", ""),
        (RECORD88,),
        "the CUDA path ended with status 70",
    ),
    "validation on weights that have travelled only in FP8": (
        ("in bfloat16\n            self._gather_stale_matrices()\n", "in bfloat16\n            pass\n"),
        (f"{RECORD92} --val-every 3", "--ranks", 2),
        "non-finite validation loss",
    ),
    "the loss read before its copy's event": (
        ("            arrival.synchronize()\n", "            pass\n"),
        (RECORD88,),
        "non-finite training loss",
    ),
    "no wait for the gradients' collectives": (
        ("            wait([reduction])\n", ""),
        (RECORD92, "--ranks", 2),
        "non-finite",
    ),
    "the small tensors' all-reduce dropped": (
        ("return dist.all_reduce(self.grads, async_op=True)", "return None"),
        (RECORD88, "--ranks", 2),
        "FAILED: grad_norm/",
    ),
    "FP8's delayed scales with each other's range": (
        ("[1.03 / 448, 1.25 / 57_344]", "[1.03 / 57_344, 1.25 / 448]"),
        (RECORD92,),
        "FAILED: grad_norm/",
    ),
}


def plant(folder, old, new):
    """In a copy of the script and the package, in whichever file has that text."""
    shutil.copy(ROOT / "train_gpt.py", folder)
    shutil.copytree(ROOT / "looped_nanogpt", folder / "looped_nanogpt")
    (path,) = (path for path in folder.rglob("*.py") if old in path.read_text())
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, tmp_path):
    edit, arguments, symptom = BUGS[name]
    plant(tmp_path, *edit)
    status = 1 if symptom.startswith("FAILED") else 2
    assert symptom in run_check(*arguments, checkout=tmp_path, status=status)
