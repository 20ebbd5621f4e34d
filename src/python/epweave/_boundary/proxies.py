"""What a block finds in place of its experts while it runs in rounds, on every rank alike.

Calling a proxy, or computing with one, is an exchange with the expert's owner. Asking for a
weight's shape, dtype or device is not.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from .._compat.torch import own_buffers, own_parameters, pytree, submodules
from .._dispatch.listed_set import ListedSet
from .rpc import Member, apply_by_name, read_weight

# By the names of torch's functions and of tensors' attributes.
_METADATA = frozenset(
    """__len__ device dim dtype element_size empty_like full_like is_complex is_cpu is_cuda
    is_floating_point is_meta layout ndim nelement new_empty new_full new_ones new_tensor new_zeros
    numel ones_like requires_grad shape size zeros_like""".split()  # noqa: SIM905
)
_VIEWS = frozenset(("T", "mT", "t", "transpose", "detach", "data", "__getitem__", "to", "float"))
# These run where the weight is. For any other, the weight comes here.
_PRODUCTS = frozenset(("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "linear", "einsum"))
_REDUCTIONS = frozenset(("sum", "mean", "norm"))
_CONSTANTS = (int, float, bool, slice, type(None), type(Ellipsis), torch.dtype)


class Caller(Protocol):
    """The rounds in which a proxy was made."""

    device: torch.device

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def run_all(self, calls: Sequence[tuple[Any, Sequence[Any], dict[str, Any]]]) -> list[Any]: ...

    def refuse(self, cause: str, remedy: str) -> NoReturn: ...

    def watch(self, fetched: Tensor, name: str) -> None: ...


class ModuleProxy(nn.Module):
    """For a module. Its attributes and buffers are those of `like`, which every rank has."""

    def __init__(self, link: Caller, member: Member, like: nn.Module) -> None:
        vars(self).update(_ep_link=link, _ep_member=member, _ep_like=like)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._ep_like)

    def _fill(self) -> None:
        """Most proxies are only called, and never need a module's tables."""
        link, member, like = self._ep_link, self._ep_member, self._ep_like
        vars(self).update(vars(nn.Module()), training=like.training)
        own_buffers(self).update(own_buffers(like))
        for name, tensor in own_parameters(like).items():
            is_none = tensor is None
            own_parameters(self)[name] = None if is_none else weight(link, member.to(name), tensor)
        for name, child in submodules(like).items():
            is_none = child is None
            submodules(self)[name] = None if is_none else ModuleProxy(link, member.to(name), child)

    def __getattr__(self, name: str) -> Any:
        if "training" not in vars(self):
            self._fill()
            return getattr(self, name)
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        found = inspect.getattr_static(self._ep_like, name)
        if isinstance(found, property):  # It may read a weight.
            return found.__get__(self)
        if callable(found):
            return MethodProxy(self._ep_link, self._ep_member.to(name))
        return getattr(self._ep_like, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ep_like, name, value)  # If the expert read it, the block would gather.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ep_link.run(self, *args, **kwargs)

    @property
    def forward(self) -> MethodProxy:  # type: ignore[override]
        return MethodProxy(self._ep_link, self._ep_member.to("forward"))

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> ModuleProxy:
        for tensor in self.parameters():
            empty = tensor.new_empty(0)
            if function(empty) is not empty:
                self._ep_link.refuse(
                    "it moves or casts an expert while the model runs",
                    "Move or cast the whole model, before calling it",
                )
        return self

    def __getitem__(self, key: Any) -> Any:
        children = submodules(self)
        return children[key] if isinstance(key, str) else [*children.values()][key]

    def __iter__(self) -> Iterator[Any]:
        children = submodules(self)
        return iter(children if isinstance(self._ep_like, nn.ModuleDict) else children.values())

    def __len__(self) -> int:
        return len(self._ep_like)

    def __bool__(self) -> bool:
        return bool(self._ep_like)


class MethodProxy:
    def __init__(self, link: Caller, member: Member) -> None:
        self._ep_link, self._ep_member = link, member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ep_link.run(self, *args, **kwargs)


class WeightProxy(Tensor):
    """For one expert's tensor, or, if its member has no number, for a whole stack of them."""

    _ep_link: Caller
    _ep_member: Member
    _ep_like: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attribute = func.__name__ in ("__get__", "__set__")
        name = func.__self__.__name__ if is_attribute else func.__name__
        leaves = pytree.tree_leaves((args, kwargs))
        remote = [leaf for leaf in leaves if isinstance(leaf, cls)]
        first = remote[0]
        link, is_subject = first._ep_link, bool(args) and args[0] is first
        if func.__name__ == "__set__" or name in ("data_ptr", "untyped_storage", "grad"):
            link.refuse(
                f"it uses the `{name}` of {first._ep_member}, which may live on another rank",
                "Do that inside the expert's `forward`, or turn this path off",
            )
        if name in _METADATA or (name in ("to", "type_as") and not is_subject):
            args, kwargs = pytree.tree_map_only(cls, lambda w: w._ep_like, (args, kwargs))
            return func(*args, **kwargs)
        if (
            is_subject
            and (view := first._ep_view(name, is_attribute, args[1:], kwargs)) is not None
        ):
            return view
        is_direct = sum(isinstance(arg, cls) for arg in args) == len(remote)
        is_one = all(each._ep_member.number is not None for each in remote)
        runs_there = name in _PRODUCTS | _REDUCTIONS and is_direct and "out" not in kwargs
        if runs_there and is_one and len({each._ep_member.owner for each in remote}) == 1:
            return link.run(apply_by_name, name, *args, **kwargs)
        args, kwargs = pytree.tree_map_only(cls, _fetcher(link, remote), (args, kwargs))
        return func(*args, **kwargs)

    def _ep_view(self, name: str, is_attribute: bool, args: Any, kwargs: Any) -> Any:
        """The result, if it is only another view of weights that stay where they are."""
        link, member, like = self._ep_link, self._ep_member, self._ep_like
        if member.number is None:
            if name == "unbind" and (*args, *kwargs.values()) in ((), (0,)):
                return tuple(self[number] for number in range(len(like)))
            index = (
                (args[0] if isinstance(args[0], tuple) else args) if name == "__getitem__" else ()
            )
            if not index or not _is_number(index[0]):
                return None
            number = range(len(like))[operator.index(index[0])]
            one = weight(link, member.numbered(number), like[number])
            return one[index[1:]] if index[1:] else one
        if name not in _VIEWS or kwargs:
            return None
        if not all(isinstance(leaf, _CONSTANTS) for leaf in pytree.tree_leaves(args)):
            return None
        step = operator.attrgetter(name) if is_attribute else operator.methodcaller(name, *args)
        shaped = step(torch.empty_like(like, device="meta", requires_grad=like.requires_grad))
        return weight(link, member.then(step), shaped)


def weight(link: Caller, member: Member, like: Tensor) -> WeightProxy:
    """Has the shape of `like`, in the memory of one number."""
    device = link.device if like.is_meta else like.device
    with torch.inference_mode(False), torch.enable_grad():
        number = torch.zeros((), dtype=like.dtype, device=device, requires_grad=like.requires_grad)
        if number.requires_grad:
            number.register_hook(functools.partial(_refuse_gradient, link, member))
        blank = number.expand(like.shape)
        made = blank.as_subclass(WeightProxy)
    made._ep_link, made._ep_member, made._ep_like = link, member, blank
    return made


def _refuse_gradient(link: Caller, member: Member, gradient: Tensor | None) -> None:
    link.refuse(
        f"it gives {member} to an autograd function of its own, which cannot reach another rank",
        "Call that function inside the expert's `forward`",
    )


def _is_number(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype != torch.bool
    return hasattr(index, "__index__") and not isinstance(index, bool)


def _fetcher(link: Caller, remote: Sequence[WeightProxy]) -> Callable[[WeightProxy], Tensor]:
    """Brings the values here, in one round. Their gradients go back to the owners."""
    pieces = {
        id(each): each.unbind() if each._ep_member.number is None else (each,) for each in remote
    }
    wanted = [piece for some in pieces.values() for piece in some]
    values = iter(link.run_all([(read_weight, (piece,), {}) for piece in wanted]))
    fetched = {}
    for each in {id(each): each for each in remote}.values():
        some = [next(values) for _ in pieces[id(each)]]
        fetched[id(each)] = torch.stack(some) if each._ep_member.number is None else some[0]
        link.watch(fetched[id(each)], str(each._ep_member))
    return lambda each: fetched[id(each)]


def member_of(value: Any) -> Member | None:
    is_proxy = type(value) in (ModuleProxy, MethodProxy, WeightProxy)
    return vars(value)["_ep_member"] if is_proxy else None


def proxies_for(link: Caller, experts: ListedSet) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each with the table of a module, and the key, where it is to stand."""
    for table, key, name, number, like in experts.weights.slots():
        member = Member(experts, number, name)
        make = weight if isinstance(like, Tensor) else ModuleProxy
        yield table, key, make(link, member, like)
