"""`record_routing` and `replay_routing`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._errors import refusal
from .._parallel_model import ParallelModel, unwrapped
from .routers import Router, routers_of


@contextlib.contextmanager
def record_routing(
    model: nn.Module, blocks: Collection[str] | None = None
) -> Iterator[dict[str, Tensor]]:
    """Gives a dict, which at the end has each block's choices for this rank's tokens.

    Each is (batch, length, k), or (tokens, k). Steps of decoding are joined along the length, and
    other passes along the first dimension. `blocks` names those to record, by default all.
    """
    routes: dict[str, Tensor] = {}
    passes: dict[str, list[Tensor]] = {}
    with contextlib.ExitStack() as stack:
        for name, router in _routers(model, blocks or ()).items():
            if blocks is None or name in blocks:
                stack.callback(setattr, router, "recorded", router.recorded)
                router.recorded = passes[name] = []
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield routes
    routes.update((name, _joined(found)) for name, found in passes.items() if found)


@contextlib.contextmanager
def replay_routing(model: nn.Module, routes: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Has each block choose as `routes` says. The router still gives the weights, and trains.

    The passes use a route's rows in turn. A token whose row is negative is left to the router, and
    so is a block whose route is None.
    """
    routers = _routers(model, routes)
    with contextlib.ExitStack() as stack:
        for name, router in routers.items():
            stack.callback(setattr, router, "route", router.route)
            is_left = name in routes and routes[name] is None
            router.route = None if is_left else Route(router, routes.get(name))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
        for router in routers.values():
            if router.route is not None:
                router.route.check_used_up()


def _routers(model: nn.Module, names: Collection[str]) -> dict[str, Router]:
    model = unwrapped(model)
    ParallelModel.of(model)
    routers = dict(routers_of(model))
    if unknown := [name for name in names if name not in routers]:
        raise refusal(
            type(model).__name__,
            f"it has no block {unknown[0]!r} with sharded experts",
            f"Use names such as {list(routers)[:2]}",
        )
    return routers


def _joined(passes: Sequence[Tensor]) -> Tensor:
    if all(each.dim() == 3 for each in passes):
        batches, lengths = zip(*(each.shape[:2] for each in passes), strict=True)
        if len(set(batches)) == 1 and set(lengths[1:]) == {1}:
            return torch.cat(list(passes), 1)
        if len(set(lengths)) == 1:
            return torch.cat(list(passes))
    return torch.cat([each.flatten(0, -2) for each in passes])


class Route:
    """One block's, and how much of it the passes have used. At its end they start again."""

    def __init__(self, router: Router, index: Tensor | None) -> None:
        self._router, self._used = router, 0
        self._index = None if index is None else torch.as_tensor(index)
        if self._index is not None and (self._index.is_floating_point() or self._index.dim() < 2):
            router.refuse("its route is not a table of integers", "Give one of (tokens, k)")

    def take(self, shape: tuple[int, ...]) -> Tensor:
        """The next rows, as (tokens, k), for tokens of this shape."""
        if (index := self._index) is None:
            self._router.refuse("`routes` has none for it", "Give None to leave it to its router")
        count, total = torch.Size(shape).numel(), index.shape[:-1].numel()
        rows = index.flatten(0, -2)[self._used : self._used + count]
        if count and index.dim() == 3 and len(shape) == 2 and shape[1] != index.shape[1]:
            start = self._used // len(index)  # These tokens go on with each sequence.
            rows = index[:, start : start + shape[1]].flatten(0, 1)
            rows = rows if shape[0] == len(index) else rows[:0]
        if len(rows) != count:
            self._misfit(f"after {self._used} tokens it is given a batch of {shape}")
        self._used = (self._used + count) % max(total, 1)
        return rows.to(torch.int64, copy=True)

    def check_used_up(self) -> None:
        if self._used:
            self._misfit(f"it was given only {self._used} tokens")

    def _misfit(self, cause: str) -> None:
        assert self._index is not None
        self._router.refuse(
            f"its route has the shape {tuple(self._index.shape)}, but {cause}",
            "Give a row for each of this rank's tokens, with -1 for padding",
        )
