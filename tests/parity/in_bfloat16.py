"""The forward reference files on the device's fast kernels, in bfloat16. `./run.sh gpu-check kernels` runs this."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from reference_case import FILES, Case, echoed_stream, forward_plan, probe

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.kernels.lookup import grad_sums
from looped_nanogpt.run.data import shard_header
from tools.node.device_checks import fastest


def losses_of_record_88(spec, kernels):
    """The case after a backward pass, and its training losses."""
    case = Case(spec, kernels, prefix_loss=False)
    plan, micro, _, _ = case.forward_inputs()
    case.trainer.loader.prefixes.entries[micro.targets] = spec["expect"]["prefix_targets"]  # with no tokenizer
    (batch,) = case.trainer.loader.work([micro], plan, training=True).batches
    return case, case.losses(batch, plan)


def losses_of_pr393(spec, kernels):
    """The same. Each token goes to the file's expert, since rounding may tip a close choice."""
    case = Case(spec, kernels)
    config, model = case.config, case.model
    model.head.data[config.vocab_size] *= spec["gate_row_scale"]
    for layer, digits in spec["expect"]["experts"].items():
        choice = torch.tensor([int(digit) for digit in digits], device=kernels.device)
        model.blocks[int(layer)].experts.choose = lambda routing, choice=choice: choice

    plan, tokens = forward_plan(case), echoed_stream(spec)
    micro = tg.unpacked(config, tokens)
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder, "train.bin")
        shard.write_bytes(shard_header(len(tokens)) + tokens.astype("<u2").tobytes())
        packer = tg.Packer(config, [shard], tg.Position())
        cursor = packer.at.cursors[spec["micro_batch"]]
        candidates, _ = tg.sampled_candidates(case.config, micro.targets, spec["candidates"], cursor)
        micro = micro._replace(candidates=candidates)

    work = case.trainer.loader.work([micro], plan, training=True)
    (batch,), ngram_rows = work.batches, case.trainer.optimizer.fetch_rows(work)
    states, copy, routing = model.features(batch, plan, model.tables(plan, ngram_rows))
    losses = kernels.train_losses(model, states, batch.targets[0]._replace(copy_mass=copy))
    losses = losses + config.recipe.balance_weight * tg.balance_loss(routing).sum()
    losses.sum().backward()
    table = case.parameters["ngram.table"]
    table.grad = torch.zeros_like(table).index_copy(0, work.route.wanted, grad_sums(ngram_rows).to(table))
    return case, losses.detach()


def reference_errors(spec, kernels):
    """The losses' relative error, and the largest of a gradient's norm and of its projection, over that norm."""
    case, losses = (losses_of_pr393 if "recipe" in spec else losses_of_record_88)(spec, kernels)
    loss_error = relative_error([losses], [torch.tensor(spec["expect"]["train_loss"])])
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
    "forward_next_a": [0.003, 0.029, 0.138],
    "loop_a": [0.003, 0.026, 0.107],
    "loop_b": [0.012, 0.203, 0.612],
    "loop_c": [0.003, 0.030, 0.098],
}


def has_tokenizer():
    try:
        return bool(tg.load_tokenizer())
    except tg.UsageError:
        return False


def check_reference_files_in_bfloat16():
    results = {}
    for path in FILES:
        if path.stem in BFLOAT16_ERRORS:
            spec = json.loads(path.read_text())
            if "recipe" in spec and not has_tokenizer():
                print(f"{path.stem} is left out: its token classes need GPT-2's tokenizer, which is not at hand")
                continue
            results[path.stem] = reference_errors(spec, replace(fastest("bf16"))).round(3).tolist()
    assert all((np.array(results[name]) < 2 * np.array(BFLOAT16_ERRORS[name])).all() for name in results), results
    return results


if __name__ == "__main__":
    print("the reference files in bfloat16: passed,", check_reference_files_in_bfloat16())
