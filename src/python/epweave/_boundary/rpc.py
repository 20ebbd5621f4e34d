"""What one rank can ask of an expert's owner, and how it names what only the owner has."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import functools
import operator
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.torch import pytree
from .._dispatch.listed_set import ListedSet, Rpc
from .._errors import ExpertParallelError
from .._probes.wrappers import expert_code
from .._sharding.sliced_weights import SlicedWeights

# True while an owner runs an RPC. Blocks that it enters then find the real experts.
serving = contextvars.ContextVar("serving", default=False)


@functools.cache
def _device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


class Modes(NamedTuple):
    """What a `with` around an expert's call can change about it."""

    grad: bool
    inference: bool
    autocast: tuple[torch.dtype | None, ...]

    @classmethod
    def now(cls) -> Modes:
        autocast = tuple(
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in _device_types()
        )
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        now = Modes.now()
        with contextlib.ExitStack() as stack:
            if now.inference != self.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, old, new in zip(_device_types(), now.autocast, self.autocast, strict=True):
                if old != new:
                    stack.enter_context(torch.autocast(kind, new, enabled=new is not None))
            yield


class Reference(abc.ABC):
    """Travels in place of something that the owner has too, or alone."""

    @abc.abstractmethod
    def resolve(self, carrier: ListedSet) -> Any: ...


@dataclass(frozen=True)
class Member:
    """An expert, or something that is reached from it. The sender's view."""

    experts: ListedSet
    number: int | None
    name: str  # As in a state dict, from the set's module.
    steps: tuple[Callable[[Any], Any], ...] = ()
    path: str = ""

    def numbered(self, number: int) -> Member:
        return replace(self, number=number)

    def then(self, step: Callable[[Any], Any]) -> Member:
        return replace(self, steps=(*self.steps, step))

    def to(self, attribute: str) -> Member:
        return replace(self.then(operator.attrgetter(attribute)), path=f"{self.path}.{attribute}")

    @property
    def owner(self) -> int:
        assert self.number is not None
        return self.experts.placement.owners[self.number]

    def reference(self) -> Reference:
        assert self.number is not None
        return _OwnMember(self.experts.block, self.number, self.name, self.steps)

    def __str__(self) -> str:
        return f"`{self.name}{self.path}`"


@dataclass(frozen=True)
class _OwnMember(Reference):
    set_number: int
    number: int
    name: str
    steps: tuple[Callable[[Any], Any], ...]

    def resolve(self, carrier: ListedSet) -> Any:
        experts: Any = carrier.channel.sets[self.set_number]
        value = experts.weights.member(self.name, self.number)
        return functools.reduce(lambda inner, step: step(inner), self.steps, value)


@dataclass(frozen=True)
class OfBlock(Reference):
    """An attribute of the block, or, with `is_code`, a function that its wrapper defines."""

    block: int  # Among the carrier's.
    name: str
    is_code: bool = False

    def resolve(self, carrier: ListedSet) -> Any:
        block = carrier.blocks[self.block]
        return expert_code(block)[self.name] if self.is_code else getattr(block, self.name)


@dataclass(frozen=True)
class Raised:
    error: BaseException


@dataclass(frozen=True)
class OwnArgument:
    """A result that is one of the call's own tensors. The caller may change that in place."""

    at: int  # Among the tensors that were sent.


@dataclass(frozen=True)
class RunCall(Rpc):
    """Calls its first argument. An error goes back to the caller, who may be ready to catch it."""

    modes: Modes
    is_stepwise: bool

    def __call__(self, experts: ListedSet, number: int, /, *args: Any, **kwargs: Any) -> Any:
        def resolved(value: Any) -> Any:
            return value.resolve(experts) if isinstance(value, Reference) else value

        token = serving.set(True)
        try:
            with self.modes.applied(), self.prepared(experts):
                function, *rest = map(resolved, args)
                result = function(*rest, **{key: resolved(value) for key, value in kwargs.items()})
        except ExpertParallelError:
            raise
        except Exception as error:
            return Raised(_portable(error))
        finally:
            serving.reset(token)
        sent = (leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        given = {id(tensor): OwnArgument(at) for at, tensor in enumerate(sent)}
        if self.is_stepwise and any(id(leaf) in given for leaf in pytree.tree_leaves(result)):
            return pytree.tree_map(lambda leaf: given.get(id(leaf), leaf), result)
        return result

    def prepared(self, experts: ListedSet) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


@dataclass(frozen=True)
class RunNumbered(RunCall):
    """For a module that picks an expert's weights by its number among all experts."""

    def prepared(self, experts: ListedSet) -> contextlib.AbstractContextManager[Any]:
        weights: Any = experts.weights
        return (
            weights.numbered() if isinstance(weights, SlicedWeights) else super().prepared(experts)
        )


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def apply_by_name(name: str, *args: Any, **kwargs: Any) -> Any:
    holder = Tensor if name.startswith("__") else nn.functional if name == "linear" else torch
    return getattr(holder, name)(*args, **kwargs)


def read_weight(weight: Tensor) -> Tensor:
    return weight.clone()
