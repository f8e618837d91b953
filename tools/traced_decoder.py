"""The KV cache's forward pass, recorded once and replayed without Python.

On four tokens, a pass is thousands of tiny operations, and calling them from Python takes longer than they do.
torch.jit.trace needs no compiler and under a second, where torch.compile would take longer than it saves.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .inputs import _Inputs
from .kv_cache import _Decoder, _Reach

# With these, Python can act on a tensor's values, and a trace would repeat the first token's choices for ever.
_READS_VALUES = {
    "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__", "equal", "allclose",
    "nonzero", "unique", "masked_select",
}  # fmt: skip


class _NoReading(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS_VALUES:
            raise RuntimeError(f"{func.__name__} cannot be traced")
        return func(*args, **(kwargs or {}))


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The value, with the function applied to each tensor in its tuples, lists and dictionaries."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _drop_idle_casts(graph: Any) -> None:
    """In float32, each `.float()` and `.to(x.dtype)` of the model returns its input."""
    for node in graph.findAllNodes("aten::to"):
        source = node.inputsAt(0)
        if source.type() == node.output().type():  # in dtype, device and shape
            node.output().replaceAllUsesWith(source)


class _TracedDecoder(_Decoder):
    """It raises on a model that cannot be traced, so _cache_problem has to pass it before it is used."""

    traced: Any = None

    def run_tail(self, inputs: _Inputs, entries: Sequence[Tensor], biases: dict[_Reach, Tensor]) -> Sequence[Tensor]:
        batch, plan, fetched = inputs
        varying = batch, fetched, biases
        tensors: list[Tensor] = []  # a trace takes nothing else
        _map_tensors(tensors.append, varying)

        def run(tensors: list[Tensor], entries: list[Tensor]) -> Sequence[Tensor]:
            given = iter(tensors)
            batch, fetched, biases = _map_tensors(lambda _: next(given), varying)
            return _Decoder.run_tail(self, (batch, plan, fetched), entries, biases)

        if self.traced is None:
            self.traced = self.trace(run, tensors, list(entries))
        with torch.jit.optimized_execution(False):  # the optimizer would start again for each new length
            return self.traced(tensors, list(entries))

    def trace(self, run: Callable[..., Sequence[Tensor]], *example: list[Tensor]) -> Any:
        with _NoReading():
            run(*example)
        self.model.requires_grad_(False)  # only then does a trace take the weights as constants
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that shapes are fixed, and that torch.jit is deprecated
            traced = torch.jit.trace(run, example, check_trace=False)
        _drop_idle_casts(traced.graph)
        torch._C._jit_pass_peephole(traced.graph, False)  # the sizes that the model reads become constants
        torch._C._jit_pass_constant_propagation(traced.graph)  # what depends on those and the weights is computed now
        torch._C._jit_pass_cse(traced.graph)
        torch._C._jit_pass_dce(traced.graph)
        return traced
