"""Private names of torch that a wrapper subclass of Tensor needs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import defined_in
from .torch import without_subclass_functions

# Operators, by their names in torch's dispatcher.
FOREACH = ("_foreach_", "_fused_", "_amp_foreach_")
FOREACH_NORM = "_foreach_norm"
FOREACH_REDUCTIONS = ("_foreach_max", "_foreach_powsum")
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
UNDECLARED_VIEWS = ("_unsafe_view",)
TO_COPY = "_to_copy"

_frame = sys._getframe
thread_frames = sys._current_frames
thread_exceptions = sys._current_exceptions


class SchemaArgument(NamedTuple):
    name: str
    default: Any
    is_written: bool


@defined_in("torch._ops")
def schema_of(operator: Any) -> tuple[str, list[SchemaArgument]]:
    schema = operator._schema
    return schema.name.partition("::")[2], [
        SchemaArgument(a.name, a.default_value, bool(a.alias_info and a.alias_info.is_write))
        for a in schema.arguments
    ]


@defined_in("torch._C")
def make_wrapper(cls: type, size: Any, stride: Any, offset: Any, like: Any) -> Any:
    """Has no memory of its own, and the dtype and device of `like`."""
    make: Any = Tensor._make_wrapper_subclass
    wrapper = make(cls, size, stride, offset, dtype=like.dtype, device=like.device)
    # Native code that goes past dispatch would otherwise crash on a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


@defined_in("torch._C")
def as_instance_of(cls: type, tensor: Tensor) -> Any:
    make: Any = Tensor._make_subclass
    return make(cls, tensor, False)


@defined_in("torch._C", "torch._tensor", "torch.nn.parameter")
def become(parameter: Tensor, other: Tensor) -> None:
    """`parameter` stays the same object, and turns into `other`, which must not be used again.

    Unlike `torch.utils.swap_tensors`, this allows weak references and graphs that are still alive.
    """
    parameter.__class__, other.__class__ = type(other), type(parameter)
    vars(parameter).update(vars(other), _is_param=True)
    torch._C._swap_tensor_impl(parameter, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)  # Which tells autograd of them again.


@defined_in("torch._C")
def without_dispatch() -> contextlib.AbstractContextManager[Any]:
    """Operations then act on a wrapper itself, which is right only for its size and strides."""
    plain: contextlib.AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return plain


@defined_in("torch._C._VariableFunctions")
def before_data_is_set(hook: Callable[[Tensor, Tensor], None]) -> object:
    """For `target.data = source`, where either is a wrapper. It asks no subclass of the source."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(target: Tensor, source: Tensor) -> Any:
        with without_subclass_functions():
            hook(target, source)
            with without_dispatch():
                return check(target, source)

    library: Any = torch.library.Library
    (registered := library("aten", "IMPL")).impl(check, checked, "PythonTLSSnapshot")
    return registered


@defined_in("torch._C")
def give_memory(wrapper: Tensor, plain: Tensor) -> None:
    """Only code that goes past the wrapper's dispatch will find it."""
    with without_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        geometry = int(wrapper.storage_offset()), wrapper.shape, wrapper.stride()
        wrapper.set_(plain.untyped_storage(), *geometry)


@defined_in("torch.optim.optimizer", "torch.utils._foreach_utils")
def allow_foreach(cls: Any) -> None:
    from torch.optim.optimizer import _foreach_supported_types as in_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as in_clipping

    in_optimizers.append(cls)
    in_clipping.append(cls)


@defined_in("torch._C", "torch.utils")
def users_of(tensor: Any) -> tuple[int, int]:
    """How many references there are to it, and to its memory."""
    return tensor._use_count(), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@defined_in("torch._C", "torch.utils")
def tensors_on(storage: Any) -> int:
    """The Python object is itself one of its users."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


@defined_in("torch._C")
def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_called_by(package: str) -> bool:
    """Whether code of that package called the caller."""
    return str(_frame(2).f_globals.get("__name__")).partition(".")[0] == package


def optimizer_being_built() -> Any:
    """The one whose `add_param_group` called the caller. No hook tells of a new optimizer."""
    frame = _frame(2)
    is_there = frame.f_code.co_name == "add_param_group"
    found = frame.f_locals.get("self") if is_there else None
    return found if isinstance(found, torch.optim.Optimizer) else None


@defined_in("torch.optim.optimizer")
def add_innermost_step_hooks(
    optimizer: Any, before: Callable[..., Any], after: Callable[..., None]
) -> None:
    """They run after all other hooks before the step, and before all others after it."""
    optimizer._optimizer_step_pre_hooks.pop(-1, None)
    optimizer._optimizer_step_pre_hooks[-1] = before
    optimizer._optimizer_step_post_hooks[-1] = after
    optimizer._optimizer_step_post_hooks.move_to_end(-1, last=False)
