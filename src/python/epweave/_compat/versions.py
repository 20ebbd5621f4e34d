"""What the runtime needs of other libraries, checked before it starts.

torch and accelerate are asked for the names that are used, whatever their version. transformers
changes what its names do, so an unknown release of it gets a warning.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
import warnings

from .._errors import ExpertParallelWarning, refusal

Release = tuple[int, int]

SUPPORTED: dict[str, list[tuple[Release, Release]]] = {
    "torch": [((2, 10), (2, 16))],
    "transformers": [((4, 57), (4, 57)), ((5, 17), (5, 27))],
    "accelerate": [((1, 10), (1, 16))],
}

# Public names that old releases lack, and then private ones, which any new release may drop.
NEEDED = {
    "torch": (
        "accelerator.set_device_index",
        "distributed.fsdp.fully_shard",
        "distributed.get_default_backend_for_device",
        "distributed.tensor.DTensor",
        "Tensor._make_subclass",
        "Tensor._make_wrapper_subclass",
        "Tensor._post_accumulate_grad_hooks",
        "Tensor._use_count",
        "_C.DisableTorchFunctionSubclass",
        "_C._AutoDispatchBelowADInplaceOrView",
        "_C._DisableTorchDispatch",
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._autograd._top_saved_tensors_default_hooks",
        "_C._current_autograd_node",
        "_C._current_graph_task_id",
        "_C._disabled_torch_dispatch_impl",
        "_C._disabled_torch_function_impl",
        "_C._has_storage",
        "_C._is_fwd_grad_enabled",
        "_C._set_throw_on_mutable_data_ptr",
        "_C._storage_Use_Count",
        "_C._swap_tensor_impl",
        "_dynamo.eval_frame.OptimizedModule",
        "_foreach_mul_",
        "_foreach_norm",
        "_grouped_mm",
        "autograd.Variable._execution_engine.queue_callback",
        "autograd._profiler_enabled",
        "autograd.forward_ad._current_level",
        "distributed._composable.contract.REGISTRY_KEY",
        "distributed._composable.contract.RegistryItem",
        "distributed.distributed_c10d._get_default_store",
        "distributed.distributed_c10d._set_pg_timeout",
        "nn.modules.dropout._DropoutNd",
        "nn.parallel.DistributedDataParallel._active_ddp_module",
        "ops.aten._has_compatible_shallow_copy_type.default",
        "ops.aten._to_copy.default",
        "optim.optimizer._foreach_supported_types",
        "overrides._get_current_function_mode_stack",
        "overrides._pop_mode",
        "overrides._push_mode",
        "utils._foreach_utils._foreach_supported_types",
        "utils._python_dispatch.TorchDispatchMode",
        "utils._python_dispatch._disable_current_modes",
        "utils._pytree",
        "utils.checkpoint._StopRecomputationError",
    ),
    "accelerate": ("Accelerator.parallelism_config",),
}


def supported(library: str) -> str:
    spans = (dict.fromkeys(f"{a}.{b}" for a, b in span) for span in SUPPORTED[library])
    return " and ".join(" to ".join(span) for span in spans)


@functools.cache
def require(library: str) -> None:
    version = importlib.import_module(library).__version__
    for name in NEEDED[library]:
        try:
            pkgutil.resolve_name(f"{library}.{name}")
        except (AttributeError, ImportError):
            raise refusal(
                f"{library} {version}",
                f"it lacks `{library}.{name}`, which epweave uses",
                f"Install a release from {supported(library)}",
            ) from None


def check_versions(*, with_transformers: bool) -> None:
    require("torch")
    if not with_transformers:
        return
    import torch.distributed as dist
    import transformers

    version = transformers.__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    is_known = any(first <= release <= last for first, last in SUPPORTED["transformers"])
    if not is_known and (not dist.is_initialized() or dist.get_rank() == 0):
        warnings.warn(
            f"epweave supports transformers {supported('transformers')}, and this is {version}. "
            "Loading, training or saving may fail. Install a supported release, or try "
            "`python -m epweave verify` and a save before a long run.",
            ExpertParallelWarning,
            stacklevel=3,
        )
