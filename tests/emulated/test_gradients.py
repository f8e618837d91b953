"""One step's gradients, by value. Norms would hide a wrong sign or a swapped row."""

import json
import re

import pytest
from emulated import MAIN_MODEL, emulate, small_flags


@pytest.mark.parametrize(("ranks", "more", "comparisons"), [(1, "", 3), (3, "--no-compile --micro-batches 3", 2)])
def test_every_gradient_equals_the_cpus_in_float32(ranks, more, comparisons):
    flags = small_flags(f"{MAIN_MODEL} --long-documents cut {more}")
    printed = emulate("tests/emulated/strict_gradients.py", *flags, options=("--ranks", ranks))
    reports = re.findall(r"(\d+) tensors, bound 0.001: (.*)", printed)
    assert len(reports) == comparisons
    assert all(int(count) > 40 and "ngram.table" in shown and "loop.gate" in shown for count, shown in reports)


def test_a_common_n_grams_gradients_add_up_as_exactly_as_in_float16():
    """Record 92 sums them in float16. In bfloat16, the same thousand terms come out several times further off."""
    errors = json.loads(emulate("tests/emulated/common_row.py").splitlines()[0])
    assert errors["ours"] < 1.2 * errors["float16"] < errors["bfloat16"] / 4
    assert errors["a fork's"] < 1e-3
