"""The forward reference files on the device's fast kernels, in bfloat16. `./run.sh gpu-check kernels` runs this."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from reference_case import FILES, Case, probe

import train_gpt as tg
from tools.node.device_checks import fastest


def reference_errors(spec, kernels):
    """The losses' relative error, and the largest of a gradient's norm and of its projection, over that norm."""
    case = Case(spec, kernels, prefix_loss=False)
    plan, micro, _, _ = case.forward_inputs()
    case.trainer.loader.prefixes[micro.targets] = spec["expect"]["prefix_targets"]  # in place of the tokenizer's
    (batch,) = case.trainer.loader.work([micro], plan, training=True).batches
    loss_error = tg.relative_error([case.losses(batch, plan)], [torch.tensor(spec["expect"]["train_loss"])])
    errors = [
        np.abs(probe(case.seed, name, case.array(name, case.parameters[name].grad)) - expected) / expected[0]
        for name, expected in spec["expect"]["grad"].items()
        if case.parameters[name].numel() >= 1000
    ]
    return np.array([loss_error, *np.max(errors, axis=0)])


# The files' own tolerances are for float32. These are the largest errors of correct bfloat16 on a CPU, in 8 runs whose
# weights were rounded differently. Twice as much is allowed.
BFLOAT16_ERRORS = {
    "forward_a": [0.006, 0.081, 0.342],
    "forward_b": [0.007, 0.050, 0.284],
    "loop_a": [0.003, 0.026, 0.107],
    "loop_b": [0.012, 0.203, 0.612],
    "loop_c": [0.003, 0.030, 0.098],
}


def check_reference_files_in_bfloat16():
    results = {}
    for path in FILES:
        if path.stem in BFLOAT16_ERRORS:
            spec = json.loads(path.read_text())
            results[path.stem] = reference_errors(spec, replace(fastest("bf16"))).round(3).tolist()
    assert all((np.array(results[name]) < 2 * np.array(usual)).all() for name, usual in BFLOAT16_ERRORS.items()), (
        results
    )
    return results


if __name__ == "__main__":
    print("the reference files in bfloat16: passed,", check_reference_files_in_bfloat16())
