"""A model whose parameters are on the meta device, and how each of them comes to have values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from .._compat.torch import own_buffers, own_parameters
from .._compat.transformers import init_weights
from .._errors import refusal
from .._ranks.placement import Placement
from .._setup.blocks import find_blocks, rewritten_parts
from .._sharding.stacked_weights import StackedWeights
from .._sharding.tensor import ShardedTensor, is_packed
from .._sharding.weights import named_tensors
from . import pretrained
from .notices import listed, warn_once_for_all
from .reading import Reader
from .tensor_files import TensorFiles

_TABLE_ELEMENTS = 1 << 14


class EmptyModel:
    def __init__(
        self, model: nn.Module, files: TensorFiles, label: str, device: torch.device
    ) -> None:
        self._model, self._device = model, device
        state = self._state()
        self.reader = Reader(model, files, label, {k: tuple(t.shape) for k, t in state.items()})

        is_dense = not any(map(rewritten_parts, model.modules()))  # A pipeline stage may be.
        blocks = [] if is_dense else find_blocks(model)
        weights = [found.weights for block in blocks for found in block.sets.values() if found]
        experts = {id(t) for w in weights for _, t, _ in w.claims(Placement.even(w.runs, 1))}
        stacked = (w.module for w in weights if isinstance(w, StackedWeights))
        tables = {id(t) for module in stacked for _, t in named_tensors(module) if _is_table(t)}
        self._tables = [key for key, tensor in state.items() if id(tensor) in tables]

        stored = {id(state[key]) for key in self.reader.stored}
        self._missing = [key for key, tensor in state.items() if id(tensor) not in stored]
        self._check_missing([key for key in self._missing if id(state[key]) in experts])
        for name, buffer in model.named_buffers():
            if buffer.is_meta and id(buffer) not in stored:
                raise refusal(
                    label,
                    f"the buffer `{name}` was made on the meta device and is not stored",
                    "Build the model as usual; from_pretrained puts its parameters on meta",
                )

    @torch.no_grad()
    def before_sharding(self) -> list[Tensor]:
        """Returns the tensors that the checkpoint lacks, newly initialised.

        Small tables beside stacked experts are read whole, as sharding keeps a copy of them.
        """
        state = self._state()
        self._allocate(state[key] for key in (*self._missing, *self._tables))
        state = self._state()
        self._initialise(state)
        self.reader.read({key: state[key] for key in self._tables}, progress=False)
        return [state[key] for key in self._missing]

    @torch.no_grad()
    def after_sharding(self, *, is_offloaded: bool, progress: bool) -> None:
        self._allocate((tensor for _, tensor in named_tensors(self._model)), is_offloaded)
        rest = {key: tensor for key, tensor in self._state().items() if key not in self._tables}
        rest = {key: tensor for key, tensor in rest.items() if not is_packed(tensor)}
        self.reader.read(rest, progress=progress)

    def _state(self) -> dict[str, Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}

    def _check_missing(self, of_experts: list[str]) -> None:
        reader = self.reader
        if keys := (of_experts if reader.is_transformers else self._missing):
            raise reader.misfit(f"it lacks {listed(keys)}")
        if keys := [k for k in self._missing if not pretrained.may_be_missing(self._model, k)]:
            text = f"it lacks {listed(keys)}, which will be newly initialised"
            warn_once_for_all(f"{reader.label}: {text}")

    def _allocate(self, tensors: Iterable[Tensor], is_offloaded: bool = False) -> None:
        """Gives each memory on the device, under every name that it has."""
        new: dict[int, Tensor] = {}
        for old in tensors:
            if id(old) in new:
                continue
            device = (
                "cpu" if is_offloaded and isinstance(old, DTensor | ShardedTensor) else self._device
            )
            data = torch.empty_like(old, device=device) if old.is_meta else old.to(device)
            if isinstance(old, nn.Parameter) and data is not old:
                data = nn.Parameter(data, old.requires_grad)
                vars(data).update(vars(old) | vars(data))
            new[id(old)] = data
        tables = [t for m in self._model.modules() for t in (own_parameters(m), own_buffers(m))]
        for table in tables:
            table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})

    def _initialise(self, state: dict[str, Tensor]) -> None:
        """Before reading, since the model's rule also overwrites a module's stored tensors."""
        model: Any = self._model
        keys = [key for key in self._missing if isinstance(state[key], nn.Parameter)]
        for key in keys:
            state[key].fill_(torch.nan if state[key].is_floating_point() else 0)
        for name in dict.fromkeys(key.rpartition(".")[0] for key in keys):
            init_weights(model, model.get_submodule(name))
        if untouched := [key for key in keys if state[key].isnan().any()]:
            cause = f"it lacks {listed(untouched)}, which the model cannot initialise"
            raise self.reader.misfit(cause)


def _is_table(tensor: Tensor) -> bool:
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    return not is_weight and tensor.numel() <= _TABLE_ELEMENTS


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers and plain tensors stay real: checkpoints lack many, such as rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: Tensor | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        # Remembered on the original, so that registering it twice still ties the two.
        state = vars(parameter)
        if "_ep_on_meta" not in state:
            empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(empty).update(state)
            state["_ep_on_meta"] = empty
        return state["_ep_on_meta"]

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _DataToMeta():
        yield


class _DataToMeta(TorchFunctionMode):
    """Lets `parameter.data = values` initialise a parameter that has been put on meta."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_setter = getattr(func, "__name__", "") == "__set__"
        if is_setter and func.__self__ is Tensor.data and args[0].is_meta:
            args = args[0], args[1].to("meta")
        return func(*args, **(kwargs or {}))
