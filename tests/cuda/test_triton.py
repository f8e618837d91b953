"""Each Triton kernel against plain PyTorch in the interpreter, and compiled for an H100."""

import os
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch
from support import CPU, ROOT, loss_inputs

import train_gpt as tg

triton = pytest.importorskip("triton")


def trial_error(option):
    """The option is adopted. Returns how far its trial is from the plain kernel's, in float32."""
    kernels = tg.FastKernels(CPU)
    assert tg.adopt(kernels, option), kernels.notes
    return tg.relative_error(*(tg._outputs(tg.TRIALS[option].exercise, k, 16) for k in (kernels, tg.FastKernels(CPU))))


def check_loss():
    for vocab, width, dtype, cap in (
        (50304, 4, torch.float32, 23),
        (10240, 3, torch.bfloat16, 40),
        (128, 1, torch.float32, 23),
    ):
        logits, ids, weights = loss_inputs(5, vocab, width)
        logits = logits.to(dtype)
        losses, grad = tg.triton_loss(logits, ids, weights, torch.float32, 0.5, cap)
        twin = logits.float().clone()
        twin_losses, factor = tg.plain_loss(twin, ids, weights, tg.FastKernels(CPU), cap)
        torch.testing.assert_close(losses, twin_losses, atol=1e-4, rtol=0)
        torch.testing.assert_close(0.5 * grad, twin * factor, atol=1e-6, rtol=1e-4)
    assert trial_error("triton_loss") < 1e-5


def check_transpose():
    x = torch.randn(144, 400).to(torch.float8_e5m2)  # whole tiles and parts, along both axes
    assert torch.equal(tg._triton_transpose(x).float(), x.float().T)


def check_mlp():
    """The interpreter has no bfloat16 products, so this is float32, and FP8 for the forward kernel alone."""
    assert trial_error("triton_mlp") < 1e-5
    a, b = (torch.randn(rows, 272).to(torch.float8_e4m3fn) for rows in (144, 400))
    expected = (0.3 * a.float() @ b.float().T).relu().square()
    torch.testing.assert_close(tg._relu_squared(a, b, torch.tensor(0.3), None).float(), expected, atol=1e-4, rtol=2**-7)
    with mock.patch.object(tg, "_fused_mlp_op", lambda x, up, down, fp8: (x @ up.T).relu() @ down):
        assert not tg.adopt(wrong := tg.FastKernels(CPU), "triton_mlp") and "it differs" in wrong.summary()


def check_fp8_mlp():
    """The interpreter's casts to FP8 are wrong, so the kernel writes float32 here."""
    a, b, hidden = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((144, 272), (400, 272), (144, 400)))
    hidden = hidden.float().abs().to(hidden.dtype)
    outputs = tg._fp8_hidden_outputs
    tg._fp8_hidden_outputs = lambda *args: [tensor.float() for tensor in outputs(*args)]
    factors = torch.tensor([0.3, 4.0])
    product = 0.3 * a.float() @ b.float().T
    for given, expected in ((None, product.relu().square()), (hidden, product * hidden.float().sqrt())):
        out, transposed, amax = tg._triton_fp8_hidden(a, b, factors, given)
        torch.testing.assert_close(4 * out, expected, atol=1e-4, rtol=1e-5)
        assert torch.equal(transposed, out.T)
        torch.testing.assert_close(amax.max(), expected.abs().max())
        plain, _, plain_amax = tg._fp8_hidden(a, b, factors, given)
        assert tg.relative_error([plain.float(), plain_amax], [out, amax.max()]) < 0.06  # the rounding of e5m2


@pytest.mark.slow
def test_the_kernels_equal_plain_pytorch_in_the_interpreter():
    code = "import test_triton as t; t.check_loss(); t.check_transpose(); t.check_mlp(); t.check_fp8_mlp()"
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests", ROOT / "tests" / "cuda")))
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build(kernel, types, constants, options):
    """Compile for sm_90, require that nothing spills, and return the kernel."""
    from triton.backends.compiler import GPUTarget

    # A launch tells the compiler which pointers and sizes are multiples of 16. With FP8 all are.
    multiples = [name for name in types if types[name].startswith(("*", "i32"))]
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in multiples}
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    assert "STACK:0 " in usage
    assert built.metadata.shared <= 232_448
    return built


@pytest.mark.parametrize("vocab", [50304, 10240])
@pytest.mark.parametrize(("logits", "grad"), [("bf16", "fp8e5"), ("bf16", "bf16"), ("fp32", "fp32")])
def test_the_loss_compiles_without_spills(logits, grad, vocab):
    types = {"logits": f"*{logits}", "ids": "*i64", "weights": "*fp32", "losses": "*fp32", "grad": f"*{grad}"}
    launch, scale = dict(tg.LOSS_LAUNCH), tg.RECORD_88.fp8_head.grad_scale
    constants = dict(V=vocab, K=4, CAP=23.0, SHIFT=5.0, WIDTH=7.5, SCALE=scale, BLOCK=launch.pop("BLOCK"))
    ptx = build(tg.loss_kernel, types, constants, launch).asm["ptx"]
    assert "ld.global.v4" in ptx and ("tanh.approx" in ptx) == (grad != "fp32")


def test_the_transpose_compiles_to_wide_loads_and_stores():
    launch = dict(tg._TRANSPOSE_LAUNCH)
    types = {"x": "*u8", "out": "*u8", "height": "i32", "width": "i32"}
    ptx = build(tg._transpose_kernel, types, {"TILE": launch.pop("TILE")}, launch).asm["ptx"]
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx


@pytest.mark.parametrize(
    ("operands", "backward"), [("fp8e4nv[128,128]", False), ("bf16[128,64]", False), ("bf16[128,64]", True)]
)
def test_the_mlp_compiles_to_fit_twice_on_a_multiprocessor(operands, backward):
    tile = f"tensordesc<bf16[{tg._MLP_TILE},{tg._MLP_TILE}]>"
    types = {"a": f"tensordesc<{operands}>", "b": f"tensordesc<{operands}>", "out": tile}
    types |= {"hidden": tile} if backward else {"scale": "*fp32"}
    constants = {"scale" if backward else "hidden": None, "N": 3072, "K": 768}
    built = build(tg._relu_squared_kernel, types, constants, tg._MLP_LAUNCH)
    assert "wgmma" in built.asm["ptx"] and "cp.async.bulk.tensor" in built.asm["ptx"]
    assert 2 * (built.metadata.shared + 1024) <= 233_472


@pytest.mark.parametrize("backward", [False, True])
def test_the_fp8_mlp_compiles_without_spills(backward):
    e4m3, e5m2 = (f"tensordesc<{dtype}[{tg._MLP_TILE},{tg._MLP_TILE}]>" for dtype in ("fp8e4nv", "fp8e5"))
    types = dict.fromkeys(("a", "out", "out_transposed"), e5m2 if backward else e4m3)
    types |= {"b": e4m3, "amax": "*fp32", "factors": "*fp32"} | ({"hidden": e4m3} if backward else {})
    constants = {"N": 2816, "K": 768} | ({} if backward else {"hidden": None})
    ptx = build(tg._fp8_hidden_kernel, types, constants, tg._FP8_MLP_LAUNCH).asm["ptx"]
    assert "wgmma" in ptx and "cvt.rn.satfinite" in ptx
