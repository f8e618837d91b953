"""Training on the emulated H100, held against the CPU path, or against itself without CUDA graphs."""

import random
import re

import check
import pytest
import torch
from emulated import EMULATOR, LOOP, MAIN_MODEL, OLDEST_TORCH, emulate, run_check, small_flags
from forks import DOCUMENTED, SOFTMAX_CHANGES, write_fork
from support import run, val_losses, write_shard

from looped_nanogpt.run.checkpoints import read_checkpoint
from looped_nanogpt.speed.fast import OPTION_NAMES

UNCOMPILED = "--depth 3 --no-compile"
SHORT = "--depth 2 --no-compile --steps 5"
# Those that the stock model takes on an H100, and that its log names one by one.
FAST_PATHS = [name for option, name in list(OPTION_NAMES.items())[4:] if option not in ("flex", "c_kernels")]


def test_the_main_model_compiled(tmp_path):
    """One test, because each step finds the compiled code of the one before."""
    printed = run_check(f"{MAIN_MODEL} --steps 8")
    assert "precision=fp8 attention=flash loss=triton compile=inductor" in printed
    assert all(f"using {name}" in printed for name in FAST_PATHS)
    assert "using FlashAttention-3" in printed and "assembled by ptxas 13.1" in printed
    assert "split keys" not in printed
    assert "; 0 graphs traced anew, 0 graph breaks" in run_check(f"{MAIN_MODEL} --steps 8", "--exact")
    run_check(f"{MAIN_MODEL} --steps 8", "--ranks", 2)


def test_the_main_model_compiled_on_the_oldest_torch():
    printed = run_check(f"{MAIN_MODEL} --steps 8", "--torch", OLDEST_TORCH, "--attention", "FA2")
    assert "compile=inductor; assembled by ptxas 13.0" in printed and ", 0 graph breaks" in printed
    assert all(f"using {name}" in printed for name in FAST_PATHS)


def test_the_script_alone_is_one_compiled_graph_and_agrees_with_the_cpu(tmp_path):
    flags = small_flags(f"{MAIN_MODEL} --steps 8 --metrics-every 0 --out {tmp_path}")
    printed = emulate("train_gpt.py", *flags, "--alone", "--run-id", "alone", options=("--attention", "FA2"))
    assert "attention=flash loss=plain compile=inductor" in printed and ", 0 graph breaks" in printed
    run("train_gpt.py", *flags, "--device", "cpu", "--precision", "bf16", "--no-compile", "--run-id", "cpu")
    expected = val_losses(tmp_path / "cpu.txt")
    assert val_losses(tmp_path / "alone.txt") == pytest.approx(expected, rel=check.TOLERANCES["val_loss"])


def test_the_emulator_itself():
    assert emulate(EMULATOR / "self_test.py", options=("--ranks", 3)).count("passed: ") == 7 + 3


def test_record88_with_the_loop_compiled():
    assert "_relu_squared_kernel" in run_check(f"--preset record88 {LOOP} --depth 2 --steps 6", "--attention", "FA2")


CASES = {
    "record88, bf16, 2 ranks": (f"--preset record88 {UNCOMPILED} --precision bf16 --steps 8", "--ranks 2"),
    "record88, recurrent, exact": (f"--preset record88 --preset recurrent {SHORT} --loop-min-passes 8", "--exact"),
    # A bank is padded to a multiple of the ranks. Whatever a capture left in its padding would count in the norm.
    "record88, clipped, exact, 3 ranks": (
        f"--preset record88 {SHORT} --grad-clip 0.01 --micro-batches 3 --step-tokens 384",
        "--exact --ranks 3",
    ),
    # At depth 3, mix_gain's gradient is a small difference of large terms, and FP8 logits move its update by a third.
    "pr393, both passes trained, compiled": (f"--preset pr393 --depth 3 {LOOP} --steps 8 --no-fp8-logits", ""),
    "pr393, recurrent": ("--preset recurrent --depth 4 --no-compile --steps 5 --loop-min-passes 7", ""),
    "pr393, fp32": (f"--preset pr393 {UNCOMPILED} --precision fp32 {LOOP} --steps 8", ""),
    "pr393, bf16, FA2, 3 ranks": (
        "--preset pr393 --depth 4 --no-compile --steps 5 --precision bf16 --micro-batches 4 --step-tokens 256",
        "--ranks 3 --attention FA2",
    ),
    "record92, 8 ranks": (f"--preset record92 {SHORT} --micro-batches 8 --step-tokens 256", "--ranks 8"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_agrees(name):
    flags, options = CASES[name]
    assert run_check(flags, *options.split()).endswith("passed\n")


def test_a_cap_and_sinks_agree_and_keep_the_compiled_model_and_its_graphs(tmp_path):
    write_fork(tmp_path, *(DOCUMENTED[name] for name in SOFTMAX_CHANGES))
    printed = run_check("--preset pr393 --depth 2 --steps 6", "--script", "fork.py", checkout=tmp_path)
    assert "using FlexAttention; using CUDA graphs" in printed and printed.endswith("passed\n")


def test_the_documented_forks_agree_and_drop_only_what_they_change(tmp_path):
    write_fork(tmp_path, *(edits for name, edits in DOCUMENTED.items() if name not in SOFTMAX_CHANGES))
    printed = run_check(
        f"--preset record88 {LOOP} --depth 5 --loop-layers 1 --steps 6 --no-compile",
        "--script",
        "fork.py",
        checkout=tmp_path,
        status=1,
    )
    assert re.findall(r"FAILED: ([^(\n]*)", printed) == [
        "not using the Triton MLP in 5 of 5 layers ",
        "not using the fused training loss ",
    ]


def test_a_fork_that_runs_two_passes_or_scales_its_loss_keeps_every_gradient(tmp_path):
    """The stock step's one pass overwrites the matrices' gradients, and takes the loss's own gradient to be 1."""
    once = "            loss += self.forward_backward(batch, plan, ngram_rows)\n"
    write_fork(tmp_path, [(once, 2 * once), ("        loss.backward()\n", "        (3 * loss).backward()\n")])
    printed = run_check(f"--preset record92 {SHORT}", "--script", "fork.py", checkout=tmp_path, status=1)
    assert re.findall(r"FAILED: (.*)", printed) == ["not using the FP8 gather (the training step has changed)"]


def test_a_fork_that_reads_an_mlps_weights_gets_them_fresh_on_every_rank(tmp_path):
    last = "        return rms(self.mix_output(x, context))\n"
    write_fork(tmp_path, [(last, f"        x = x + self.blocks[-1].mlp.down[0]\n{last}")])
    printed = run_check(f"--preset record92 {SHORT}", "--script", "fork.py", "--ranks", 2, checkout=tmp_path, status=1)
    (failure,) = set(re.findall(r"FAILED: (.*)", printed))  # each rank says it
    assert failure.startswith("not using the FP8 gather (training needs")


def test_a_fork_of_the_rows_rule_with_a_state_of_its_own_costs_only_that_kernel(tmp_path):
    state = '"age": zeros.sum(1, keepdim=True)'
    step = "update = lr * p.bias2.sqrt() * grad /"
    write_fork(
        tmp_path, [(state, f'{state}, "mean": zeros'), (step, step.replace("grad", 'p.state["mean"].lerp_(grad, 0.5)'))]
    )
    printed = run_check(f"--preset record92 {SHORT}", "--script", "fork.py", checkout=tmp_path, status=1)
    assert re.findall(r"FAILED: (.*)", printed) == ["not using the Triton update of rows (row_adam_step has changed)"]


def test_the_fp8_gather_changes_no_bit(tmp_path):
    flags = small_flags(f"--preset pr393 --depth 4 --no-compile --steps 6 --checkpoint-at-end --out {tmp_path}")
    for name in ("fp8-gather", "no-fp8-gather"):
        emulate("train_gpt.py", *flags, f"--{name}", "--run-id", name, options=("--ranks", 2))
    got, expected = (read_checkpoint(tmp_path / name / "step_000006.pt") for name in ("fp8-gather", "no-fp8-gather"))
    torch.testing.assert_close(got["weights"], expected["weights"], atol=0, rtol=0)


def test_a_softmax_that_is_first_met_in_mid_run_compiles_outside_a_capture(tmp_path):
    """Warm-up's batch has too many distinct targets for 96 candidates. Some later ones do not."""
    chance = random.Random(1)

    def documents(count, distinct):
        return [999 if i % 40 == 0 else chance.randrange(distinct) for i in range(count)]

    write_shard(tmp_path / "train_0.bin", documents(1100, 999) + documents(1200, 40) + documents(20_000, 999))
    write_shard(tmp_path / "val_0.bin", documents(2000, 999))
    flags = f"--preset record92 --depth 2 --steps 6 --candidates 96 512 768 --no-flash-attention --data {tmp_path}"
    # Blocked attention reaches no further than the longest document, which a graph's padding lengthens. With windows
    # shorter than the documents, both runs sum over the same keys, and so round alike.
    flags += " --windows 8 16"
    run_check(f"{flags} --vocab-size 1000 --long-documents cut --no-whole-steps", "--exact")


def test_inductor_transposes_nothing_byte_by_byte(tmp_path):
    printed = emulate("tests/emulated/scattered_stores.py")
    tiled, fused = map(int, re.findall(r"scattered stores: (\d+)", printed))
    assert tiled == 0 and fused > 0
