"""Stacked weights that the block computes with by itself."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import own_parameters
from .._errors import refusal
from .listed_weights import Slot
from .stacked_weights import StackedWeights
from .weights import Weights


class SlicedWeights(StackedWeights):
    """For code that takes one expert's slice at a time, by its number among all experts."""

    def __init__(self, module: nn.Module, label: str, only: Collection[str] | None) -> None:
        super().__init__(module, label, only)
        for name, (shape, rows) in self.stacked.items():
            if rows != 1 or shape[0] != self.count:
                raise refusal(
                    label,
                    f"`{name}` has the shape {shape}, and not one slice for each of "
                    f"{self.count} experts",
                    "Give it the shape (experts, ...)",
                )

    def opened(self, number: int | None = None) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """The code goes on counting all experts."""
        return Weights.opened(self)

    def _tables(self) -> Iterator[tuple[dict[str, Any], str, str]]:
        for name in self.stacked:
            path, _, key = name.rpartition(".")
            table = own_parameters(self.module.get_submodule(path))
            if key in table:
                yield table, key, name

    def slots(self) -> Iterator[Slot]:
        for table, key, name in self._tables():
            whole = table[key].new_empty(()).expand(self.stacked[name][0])
            yield Slot(table, key, name, None, whole.requires_grad_(table[key].requires_grad))

    def member(self, name: str, number: int) -> Tensor:
        stack: Tensor = operator.attrgetter(name)(self.module)
        return stack[self.local.index(number) if self._is_open else number]

    @contextlib.contextmanager
    def numbered(self) -> Iterator[None]:
        """Lets the module index its slices by the numbers that the experts have among all."""
        tables = self._tables() if self._is_open else ()
        real = [(table, key, table[key], name) for table, key, name in tables]
        for table, key, tensor, name in real:
            table[key] = _OwnSlices(self, name, tensor)
        try:
            yield
        finally:
            for table, key, tensor, _ in real:
                table[key] = tensor


class _OwnSlices:
    def __init__(self, weights: SlicedWeights, name: str, tensor: Tensor) -> None:
        self._local, self._tensor = weights.local, tensor
        self.shape = torch.Size(weights.stacked[name][0])
        self.dtype, self.device = tensor.dtype, tensor.device
        self._error = refusal(
            weights.label,
            f"a call for one expert uses more of `{name}` than that expert's slice",
            f"Use it only as `{name}[number]`",
        )

    def __getitem__(self, index: Any) -> Tensor:
        number, *rest = index if isinstance(index, tuple) else (index,)
        if not hasattr(number, "__index__") or operator.index(number) not in self._local:
            raise self._error
        return self._tensor[(self._local.index(operator.index(number)), *rest)]

    def __getattr__(self, name: str) -> Any:
        raise vars(self)["_error"]

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        raise next(arg for arg in args if isinstance(arg, cls))._error


class InlineWeights(StackedWeights):
    """For code that takes whole stacks. That code, which the wrapper cuts out, is the module's
    `forward` while it serves or is probed. A call's first argument names it."""

    def __init__(
        self,
        block: nn.Module,
        label: str,
        only: Collection[str],
        code: Mapping[str, Callable[..., Tensor]],
    ) -> None:
        super().__init__(block, label, only)
        self._code = code

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)  # The block's hooks have had their turn.

    @contextlib.contextmanager
    def recounted(self, module: nn.Module, experts: Sequence[int]) -> Iterator[None]:
        state = vars(module)
        own = {"forward": state["forward"]} if "forward" in state else {}
        state["forward"] = MethodType(self._run, module)
        try:
            with super().recounted(module, experts):
                yield
        finally:
            del state["forward"]
            state.update(own)

    def _run(self, block: nn.Module, name: str, *args: Any) -> Tensor:
        return self._code[name](block, *args)
