"""Private names of torch."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from . import defined_in

__all__ = ["pytree"]

# Tensors and autograd.


@defined_in("torch._C")
def version_of(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


@defined_in("torch._C")
def has_storage(tensor: Tensor) -> bool:
    """A sparse tensor has none, and a wrapper subclass none that has an address."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    return torch._C._has_storage(tensor) and not is_wrapper


@defined_in("torch._C")
def without_subclass_functions() -> contextlib.AbstractContextManager[Any]:
    plain: contextlib.AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return plain


@defined_in("torch._C._VariableFunctions")
def grouped_product() -> Any:
    """What `functional.grouped_mm` comes down to."""
    return torch._grouped_mm


@defined_in("torch._C._VariableFunctions")
def norms_of(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


@defined_in("torch._C._VariableFunctions")
def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


@defined_in("torch._C")
def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


@defined_in("torch.autograd.forward_ad")
def is_in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


@defined_in("torch._C._autograd")
def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pair that packs and unpacks what autograd saves, if one is in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@defined_in("torch.utils._python_dispatch", "torch._decomp.decompositions")
def seeing_casts(note: Callable[[Tensor, Tensor], None]) -> contextlib.AbstractContextManager[Any]:
    """Calls `note` with each tensor that is copied to another dtype, and with the copy."""

    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            result = func(*args, **kwargs)
            is_cast = func is torch.ops.aten._to_copy.default and not kwargs.get("memory_format")
            if is_cast and (result.device, result.layout) == (args[0].device, torch.strided):
                note(args[0], result)
            return result

    return Mode()


def checkpoint_hooks() -> object:
    """Differs for each non-reentrant checkpoint that is running. None outside any."""
    hooks = saved_tensor_hooks()
    pack = hooks and hooks[0]
    return pack if getattr(pack, "__module__", "") == "torch.utils.checkpoint" else None


@defined_in("torch.autograd.variable")
def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@defined_in("torch.autograd")
def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


class RouterMode(TorchFunctionMode):
    """Sees a router's operations, and not those that the runtime makes meanwhile."""


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    modes = _function_modes()
    others = [mode for mode in modes if not isinstance(mode, RouterMode)]
    _replace_function_modes(modes, others)
    try:
        yield
    finally:
        _replace_function_modes(others, modes)


@defined_in("torch.overrides")
def _function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


@defined_in("torch.overrides")
def _replace_function_modes(old: list[Any], new: list[Any]) -> None:
    if len(old) != len(new):
        for _ in old:
            torch.overrides._pop_mode()
        for mode in new:
            torch.overrides._push_mode(mode)


@defined_in("torch.utils._python_dispatch")
@contextlib.contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """Hides operations from selective checkpointing, which counts on seeing the same ones twice.

    So does the keeping of a router's decisions.
    """
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), unwatched():
        yield


# Not None while `torch.compile` is at work, also in a function that it has left to Python. It is
# not wrapped, since the wrapper would be compiled.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


# Modules. These tables keep None and repeated entries, which the public iterators drop.


@defined_in("torch.nn.modules.module")
def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


@defined_in("torch.nn.modules.module")
def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


@defined_in("torch.nn.modules.module")
def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


@defined_in("torch.nn.modules.module")
def call_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


@defined_in("torch.nn.modules.module")
def global_call_hooks() -> tuple[dict[int, Any], ...]:
    home = nn.modules.module
    return (
        home._global_forward_hooks,
        home._global_forward_pre_hooks,
        home._global_backward_hooks,
        home._global_backward_pre_hooks,
    )


@defined_in("torch.nn.modules.module")
def drop_hooks(module: nn.Module) -> None:
    """For a shallow copy: the tables are replaced and not cleared. It is uncompiled too."""
    state = vars(module)
    state.update({key: type(value)() for key, value in state.items() if key.endswith("hooks")})
    state.pop("_compiled_call_impl", None)


@defined_in("torch.nn.modules.module")
def drop_call_hooks_from(module: nn.Module, package: str) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(table.items()):
            if str(getattr(hook, "__module__", "")).partition(".")[0] == package:
                del table[key]


@defined_in("torch.nn.modules.dropout")
def is_dropout(module: nn.Module) -> TypeGuard[nn.Dropout]:
    return isinstance(module, nn.modules.dropout._DropoutNd)


@defined_in("torch._dynamo.eval_frame")
def inside_compiled(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` wrapped, if `module` is such a wrapper."""
    from torch._dynamo.eval_frame import OptimizedModule

    return module._orig_mod if isinstance(module, OptimizedModule) else None


@defined_in("torch._dynamo.eval_frame")
def uncompiled_key(key: str) -> str:
    return key.replace("_orig_mod.", "")


@defined_in("torch.nn.modules.module")
def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


# Process groups.


@defined_in("torch.distributed.distributed_c10d")
def devices_of(group: dist.ProcessGroup) -> list[torch.device]:
    """The kinds of device from which the group can send."""
    devices: list[torch.device] = group._device_types
    return devices


@defined_in("torch.distributed.distributed_c10d")
def timeout_of(group: Any) -> timedelta | None:
    try:
        timeout: timedelta = group._get_backend(devices_of(group)[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # Not every backend has options.
        return None
    return timeout


# DDP and FSDP2.


@defined_in("torch.nn.parallel.distributed")
def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._active_ddp_module


@defined_in("torch.nn.parallel.distributed")
def ddp_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The list itself, which may be changed while DDP is being built."""
    return ddp._module_parameters


@defined_in("torch.nn.parallel.distributed")
def ignored_by_ddp(module: nn.Module) -> Any:
    """The names of the parameters and buffers of which each rank has its own."""
    name = "_ddp_params_and_buffers_to_ignore"
    return vars(module).get(name) or getattr(type(module), name, ())


@defined_in("torch.distributed._composable.contract")
def mark_as_managed(module: nn.Module) -> None:
    """`fully_shard` and `replicate` each leave alone a module that the other one manages."""
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    registry = vars(module).setdefault(REGISTRY_KEY, OrderedDict())
    registry.update(replicate=RegistryItem(), fully_shard=RegistryItem())


@defined_in("torch.distributed.distributed_c10d")
def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


@defined_in("torch.distributed.distributed_c10d")
def set_timeout(timeout: timedelta) -> None:
    """Of the default group."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout)


def is_out_of_memory(error: object) -> bool:
    is_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
