"""Each Triton kernel against plain PyTorch in the interpreter, and compiled for an H100."""

import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch
from support import CPU, ROOT, loss_inputs

import train_gpt as tg
from looped_nanogpt.common import relative_error
from looped_nanogpt.kernels.experts import _EXPERT_LAUNCH, _EXPERT_TILE, _experts_kernel, _experts_weight_grad_kernel
from looped_nanogpt.kernels.fp8 import _TRANSPOSE_LAUNCH, QKV_GRAD_SCALE, _transpose_kernel, launch_transpose
from looped_nanogpt.kernels.loss import loss_kernel, loss_launch, plain_loss, triton_loss
from looped_nanogpt.kernels.mlp import (
    _FP8_MLP_LAUNCH,
    _MLP_LAUNCH,
    _MLP_TILE,
    _fp8_hidden,
    _fp8_hidden_kernel,
    _relu_squared_kernel,
    fp8_hidden_outputs,
    launch_fp8_hidden,
    launch_relu_squared,
)
from looped_nanogpt.kernels.pointer import _POINTER_LAUNCH, _pointer_backward_kernel, _pointer_kernel
from looped_nanogpt.kernels.qkv import (
    _ROPE_LAUNCH,
    _rope_backward_kernel,
    _rope_kernel,
    launch_rope_backward,
    launch_rope_forward,
    rope_backward_outputs,
)
from looped_nanogpt.kernels.rows import ROW_LAUNCH, row_adam_kernel
from looped_nanogpt.speed.choice import choose_assembler
from looped_nanogpt.speed.fast import FastKernels
from looped_nanogpt.speed.trials import TRIALS, _outputs, adopt

triton = pytest.importorskip("triton")


def trial_error(option):
    """The option is adopted. Returns how far its trial is from the plain kernel's, in float32."""
    kernels = FastKernels(CPU)
    assert adopt(kernels, option), kernels.notes
    return relative_error(*(_outputs(TRIALS[option].exercise, k, 16) for k in (kernels, FastKernels(CPU))))


def check_loss():
    for vocab, width, dtype, cap in (
        (50304, 4, torch.float32, 23),
        (10240, 3, torch.bfloat16, 40),
        (128, 1, torch.float32, 23),
    ):
        logits, ids, weights = loss_inputs(5, vocab, width)
        logits = logits.to(dtype)
        plain = tg.Targets(ids, weights, None)
        logits[4, -2] = 500  # a gate that takes nearly all
        for targets in (plain, plain._replace(gate=-2, copy_mass=torch.rand(5, 2) / 2)):
            losses, grad, copy_grad = triton_loss(logits, targets, torch.float32, 0.5, cap)
            twin = logits.float().clone()
            twin_losses, factor, twin_copy_grad = plain_loss(twin, targets, FastKernels(CPU), cap)
            torch.testing.assert_close(losses, twin_losses, atol=1e-4, rtol=0)
            torch.testing.assert_close(0.5 * grad, twin * factor, atol=1e-6, rtol=1e-4)
            torch.testing.assert_close(copy_grad, twin_copy_grad, atol=1e-6, rtol=1e-4)
    assert trial_error("triton_loss") < 1e-5


def check_loss_from_a_table():
    """Every finite e4m3 value is a logit here. The targets' are normal ones: the interpreter misreads the others."""
    codes = torch.arange(256, dtype=torch.uint8)
    logits = codes[codes % 128 != 127].repeat(5, 9).view(torch.float8_e4m3fn)
    ids = torch.randint(60, 95, (5, 4)) + 127 * torch.randint(2, (5, 4))
    plain = tg.Targets(ids, torch.rand(5, 4), None)
    for cap, targets in ((23, plain), (40, plain._replace(gate=100, copy_mass=torch.rand(5, 2) / 2))):
        got = triton_loss(logits, targets, torch.float32, 0.5, cap)
        torch.testing.assert_close(
            got, triton_loss(logits.float(), targets, torch.float32, 0.5, cap), atol=1e-5, rtol=1e-4
        )


def check_rows():
    assert trial_error("triton_rows") < 1e-5


def check_transpose():
    x = torch.randn(144, 400).to(torch.float8_e5m2)  # whole tiles and parts, along both axes
    assert torch.equal(launch_transpose(x, None).float(), x.float().T)
    source = torch.tensor([143, -1, 0, 5], dtype=torch.int32)
    assert torch.equal(launch_transpose(x, source).float(), x.float()[source].T * (source >= 0))


def check_experts_and_pointer():
    assert trial_error("triton_experts") < 1e-5
    assert trial_error("triton_pointer") < 1e-5


def rope_backward_outputs_in_float32(*args):
    return [tensor.float() for tensor in rope_backward_outputs(*args)]


@mock.patch("looped_nanogpt.kernels.qkv.rope_backward_outputs", rope_backward_outputs_in_float32)
def check_rope():
    """In float32 throughout, and with a head whose quarters are no power of 2."""
    position = torch.arange(70) % 30
    first = (position == 0)[:, None]
    cos_sin, scale = tg.rotary_cos_sin(position, torch.rand(6), paired=True), torch.tensor(0.3)
    for qk_dim, v_dim, shift in ((24, 24, first), (24, 12, None), (12, 24, None), (12, 12, None)):
        sizes = [4, qk_dim, v_dim]
        qkv = torch.randn(70, 4 * (2 * qk_dim + v_dim), requires_grad=True)
        q, k, v = (x.unflatten(1, (4, -1)) for x in qkv.split([4 * qk_dim, 4 * qk_dim, 4 * v_dim], 1))
        q, k = tg.qk_norm_and_rope(q, k, cos_sin, scale)
        k = k if shift is None else tg.shift_keys(k, first, tg.Kernels())
        q, k = (tg.widened(x, v_dim) for x in (q, k))
        torch.testing.assert_close(launch_rope_forward(qkv.detach(), cos_sin, scale, shift, sizes), (q, k))

        grads = [torch.randn_like(x) for x in (q, k, v)]
        grad, transposed = launch_rope_backward(qkv.detach(), cos_sin, scale, shift, sizes, grads)
        torch.testing.assert_close(QKV_GRAD_SCALE * grad, torch.autograd.grad((q, k, v), qkv, grads)[0])
        assert torch.equal(transposed, grad.T)
        without_v = qkv.detach()[:, : 8 * qk_dim].contiguous()
        torch.testing.assert_close(launch_rope_forward(without_v, cos_sin, scale, shift, sizes), (q, k))
        assert torch.equal(launch_rope_backward(without_v, cos_sin, scale, shift, sizes, grads)[0], grad)


def check_mlp():
    """The interpreter has no bfloat16 products, so this is float32, and FP8 for the forward kernel alone."""
    assert trial_error("triton_mlp") < 1e-5
    a, b = (torch.randn(rows, 272).to(torch.float8_e4m3fn) for rows in (144, 400))
    expected = (0.3 * a.float() @ b.float().T).relu().square()
    torch.testing.assert_close(
        launch_relu_squared(a, b, torch.tensor(0.3), None).float(), expected, atol=1e-4, rtol=2**-7
    )
    with mock.patch("looped_nanogpt.speed.fast.fused_mlp_op", lambda x, up, down, fp8: (x @ up.T).relu() @ down):
        assert not adopt(wrong := FastKernels(CPU), "triton_mlp") and "it differs" in wrong.summary()


def fp8_hidden_outputs_in_float32(*args):
    return [tensor.float() for tensor in fp8_hidden_outputs(*args)]


@mock.patch("looped_nanogpt.kernels.mlp.fp8_hidden_outputs", fp8_hidden_outputs_in_float32)
def check_fp8_mlp():
    """The interpreter's casts to FP8 are wrong, so the kernel writes float32 here."""
    a, b, hidden = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((144, 272), (400, 272), (144, 400)))
    hidden = hidden.float().abs().to(hidden.dtype)
    factors = torch.tensor([0.3, 4.0])
    product = 0.3 * a.float() @ b.float().T
    for given, expected in ((None, product.relu().square()), (hidden, product * hidden.float().sqrt())):
        out, transposed, amax = launch_fp8_hidden(a, b, factors, given)
        torch.testing.assert_close(4 * out, expected, atol=1e-4, rtol=1e-5)
        assert torch.equal(transposed, out.T)
        torch.testing.assert_close(amax.max(), expected.abs().max())
        plain, _, plain_amax = _fp8_hidden(a, b, factors, given)
        assert relative_error([plain.float(), plain_amax], [out, amax.max()]) < 0.06  # the rounding of e5m2


@pytest.mark.slow
def test_the_kernels_equal_plain_pytorch_in_the_interpreter():
    code = "import test_triton as t; " + "; ".join(f"t.{name}()" for name in globals() if name.startswith("check_"))
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests", ROOT / "tests" / "cuda")))
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@mock.patch.dict(os.environ)
def build(kernel, types, constants, options):
    """Compile for sm_90, require that nothing spills, and return the kernel."""
    from triton.backends.compiler import GPUTarget

    choose_assembler((9, 0), cuda="13.0")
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
    assert "STACK:0 " in usage, usage
    if kernel in (_fp8_hidden_kernel, _experts_kernel, _experts_weight_grad_kernel):
        assert int(re.search(r"REG:(\d+)", usage)[1]) <= 128  # so that two programs share a multiprocessor
    assert built.metadata.shared <= 232_448
    return built


@pytest.mark.parametrize(("vocab", "pointer"), [(50304, False), (50304, True), (10240, True)])
@pytest.mark.parametrize(
    ("logits", "grad"), [("fp8e4nv", "fp8e5"), ("bf16", "fp8e5"), ("bf16", "bf16"), ("fp32", "fp32")]
)
def test_the_loss_compiles_without_spills(logits, grad, vocab, pointer):
    types = {"logits": f"*{logits}", "ids": "*i64", "weights": "*fp32", "losses": "*fp32", "grad": f"*{grad}"}
    launch, scale = loss_launch(vocab), tg.RECORD_88.fp8_head.grad_scale
    constants = dict(V=vocab, K=4, GATE=vocab - 1, CAP=23.0, SHIFT=5.0, WIDTH=7.5, SCALE=scale)
    (types if pointer else constants).update(dict.fromkeys(("copy", "copy_grad"), "*fp32" if pointer else None))
    from_table = logits == "fp8e4nv"
    (types if from_table else constants)["table"] = "*fp32" if from_table else None
    ptx = build(loss_kernel, types, constants | {"BLOCK": launch.pop("BLOCK")}, launch).asm["ptx"]
    assert ("ld.global.v2" if from_table else "ld.global.v4") in ptx  # 8 logits at a time
    assert ("tanh.approx" in ptx) == (grad != "fp32" and not from_table)


def build_with(kernel, launch, **arguments):
    """Text is an argument's type, and anything else is its constant value."""
    types = {name: value for name, value in arguments.items() if isinstance(value, str)}
    constants = {name: value for name, value in (launch | arguments).items() if name in kernel.arg_names}
    options = {name: value for name, value in launch.items() if name not in kernel.arg_names}
    return build(kernel, types, {name: x for name, x in constants.items() if name not in types}, options).asm["ptx"]


@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_the_update_of_rows_compiles_to_wide_loads_and_stores(ranks):
    numbers = dict.fromkeys(("variances", "ages", "lr", "decay", "beta2", "bias2", "age", "slowdown"), "*fp32")
    tensors = dict(old="*bf16", new="*bf16", rows="*i64", arrived="*fp16", sources="*i32")
    ptx = build_with(row_adam_kernel, ROW_LAUNCH, **tensors, **numbers, D=768, RANKS=ranks, SCALE=1 / 8)
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx


@pytest.mark.parametrize(("words", "source"), [("*u8", None), ("*u8", "*i32"), ("*bf16", "*i32")])
def test_the_transpose_compiles_to_wide_loads_and_stores(words, source):
    ptx = build_with(_transpose_kernel, _TRANSPOSE_LAUNCH, x=words, out=words, source=source, height="i32", width="i32")
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx


@pytest.mark.parametrize(("qk_dim", "v_dim", "first"), [(128, 128, "*i1"), (64, 128, None), (64, 64, None)])
def test_rope_compiles_without_spills(qk_dim, v_dim, first):
    common = dict(qk="*bf16", cos_sin="*fp32", scale="*fp32", first=first, T="i32")
    common |= dict(ROW=6 * (2 * qk_dim + v_dim), H=6, Q=32, D=qk_dim, OUT=v_dim)
    assert "st.global.v4" in build_with(_rope_kernel, _ROPE_LAUNCH, **common, q_out="*bf16", k_out="*bf16")
    common |= dict.fromkeys(("q_grad", "k_grad", "v_grad"), "*bf16") | dict(out="*fp8e4nv", out_transposed="*fp8e4nv")
    ptx = build_with(_rope_backward_kernel, _ROPE_LAUNCH, **common, V=v_dim, GRAD_SCALE=1 / 448)
    assert "cvt.rn.satfinite" in ptx and "st.global.b8" not in ptx


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_experts_compile_without_spills(fp8, backward):
    weights = "*fp8e4nv" if fp8 else "*bf16"
    rows = "*fp8e5" if fp8 and backward else weights
    launch = _EXPERT_LAUNCH | {"TILE": _EXPERT_TILE}
    common = dict(a=rows, b=weights, factors="*fp32", source="*i32", owner="*i32", R="i32")
    to_rows = dict(out=rows, out_transposed=rows, out_scale="*fp32", amax="*fp32", hidden=weights if backward else None)
    to_tokens = dict(out="*bf16", out_transposed=None, out_scale=None, amax=None, hidden=None)
    operands = dict(a=rows, b=weights) if backward else dict(a=weights, b="*fp8e5" if fp8 else weights)
    for ptx in (
        build_with(_experts_kernel, launch, **common, **to_rows, N=1024, K=768, B_EXPERT=1024 * 768, B_ROW=768),
        build_with(_experts_kernel, launch, **common, **to_tokens, N=768, K=1024, B_EXPERT=1024, B_ROW=8192),
        build_with(
            _experts_weight_grad_kernel, launch, **operands,
            out="*bf16", factor="*fp32", row_starts="*i32", R="i32", M=1024, N=768,
        ),
    ):  # fmt: skip
        assert "wgmma" in ptx and "cp.async" in ptx and "st.global.b8" not in ptx


def test_the_pointer_compiles_without_spills():
    common = dict(q="*bf16", k="*bf16", tokens="*i32", next_tokens="*i32", earliest="*i32", log_totals="*fp32")
    common |= dict(T="i32", D=128, SCALE=128**-0.5)
    backward = dict(copied_grad="*fp32", delta="*fp32", seen_until="*i32", q_grad="*bf16", k_grad="*bf16")
    assert "wgmma" in build_with(_pointer_kernel, _POINTER_LAUNCH, **common, sink_scores="*fp32", out="*fp32")
    assert "wgmma" in build_with(_pointer_backward_kernel, _POINTER_LAUNCH, **common, **backward)


@pytest.mark.parametrize(
    ("operands", "backward"), [("fp8e4nv[128,128]", False), ("bf16[128,64]", False), ("bf16[128,64]", True)]
)
def test_the_mlp_compiles_to_fit_twice_on_a_multiprocessor(operands, backward):
    tile = f"tensordesc<bf16[{_MLP_TILE},{_MLP_TILE}]>"
    types = {"a": f"tensordesc<{operands}>", "b": f"tensordesc<{operands}>", "out": tile}
    types |= {"hidden": tile} if backward else {"scale": "*fp32"}
    constants = {"scale" if backward else "hidden": None, "N": 3072, "K": 768}
    built = build(_relu_squared_kernel, types, constants, _MLP_LAUNCH)
    assert "wgmma" in built.asm["ptx"] and "cp.async.bulk.tensor" in built.asm["ptx"]
    assert 2 * (built.metadata.shared + 1024) <= 233_472


@pytest.mark.parametrize("backward", [False, True])
def test_the_fp8_mlp_compiles_without_spills(backward):
    e4m3, e5m2 = (f"tensordesc<{dtype}[{_MLP_TILE},{_MLP_TILE}]>" for dtype in ("fp8e4nv", "fp8e5"))
    types = dict.fromkeys(("a", "out", "out_transposed"), e5m2 if backward else e4m3)
    types |= {"b": e4m3, "amax": "*fp32", "factors": "*fp32"} | ({"hidden": e4m3} if backward else {})
    constants = {"N": 2816, "K": 768} | ({} if backward else {"hidden": None})
    ptx = build(_fp8_hidden_kernel, types, constants, _FP8_MLP_LAUNCH).asm["ptx"]
    assert "wgmma" in ptx and "cvt.rn.satfinite" in ptx
