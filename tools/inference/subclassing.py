"""Gives a model's kernels other ways to do some of their operations. An exported model has a copy of this."""

import functools
from typing import TYPE_CHECKING, Any

import train_gpt as tg

# A mixin's real base is the class of the model's own kernels, which may be a fork's.
if TYPE_CHECKING:
    KernelsMixin = tg.Kernels
else:
    KernelsMixin = object


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(mixin.__name__, (mixin, base), {})


def with_mixin(model: tg.GPT, mixin: type, **state: Any) -> tg.GPT:
    """The same model, whose kernels also have the mixin's methods, and these attributes."""
    base: type = type(model.kernels)
    kernels: Any = object.__new__(_subclass(mixin, base))
    vars(kernels).update(vars(model.kernels), **state)
    return model.with_kernels(kernels)
