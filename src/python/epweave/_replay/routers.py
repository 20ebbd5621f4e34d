"""Follows the calls of each module that routes, but only those that something needs followed."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from .._boundary.boundary import Boundary
from .._compat.checkpoint import first_passes
from .._compat.torch import compiler_callback, is_in_backward, unwatched, without_dispatch_modes
from .._dispatch.expert_set import ExpertSet
from .._errors import refusal
from .._routing.routed import Routed
from .._routing.signature import Arguments, Role
from .choices import Choices
from .counts import MASK, Padding, TokenCounts, is_training_pass
from .tapes import Tape, TapeReader, tape_for, tapes_left
from .watcher import Watcher

if TYPE_CHECKING:
    from .routes import Route

ROUTER = "_ep_router"  # On a block.

_current: contextvars.ContextVar[Pass | None] = contextvars.ContextVar("pass", default=None)


def follow_routers(model: nn.Module) -> None:
    parents = {child: module for module in model.modules() for child in module.children()}
    routers: dict[nn.Module, Router] = {}
    paddings: dict[nn.Module | None, Padding | None] = {None: None}
    for block in model.modules():
        boundary = vars(block).get("_ep_boundary")
        if not isinstance(boundary, Boundary) or not any(boundary.sets.values()):
            continue
        sets = [*filter(None, boundary.sets.values())]
        path = [block]
        while path[-1] in parents:
            path.append(parents[path[-1]])
        callers = (module for module in path[1:] if type(module).forward is not nn.Module.forward)
        scope = block if _routes_by_itself(block, sets) else next(callers, block)
        if (masked := _given_the_mask(path)) not in paddings:
            paddings[masked] = Padding(masked)  # type: ignore[arg-type]
        if scope not in routers:
            routers[scope] = vars(block)[ROUTER] = Router(scope, boundary, paddings[masked])
        boundary.on_entry.append(routers[scope].check_followed)
        for expert_set in sets:
            expert_set.routing = expert_set.routing or SetRouting(expert_set, paddings[masked])
            routers[scope].sets[expert_set] = expert_set.routing


def _routes_by_itself(block: nn.Module, sets: Sequence[ExpertSet]) -> bool:
    """Not so if it has nothing but experts, or if its caller goes past its `forward`."""
    experts = {id(shard.tensor) for each in sets for shard in each.weights.shards()}
    lists = (each.weights.module for each in sets if each.weights.module is not block)
    experts.update(id(parameter) for module in lists for parameter in module.parameters())
    if all(id(parameter) in experts for parameter in block.parameters()):
        return False
    methods = {method for method, *_ in getattr(block, "_ep_regions", [("forward",)])}
    forward = inspect.unwrap(type(block).forward)
    return not methods.isdisjoint(("forward", *forward.__code__.co_names))


def _given_the_mask(path: Sequence[nn.Module]) -> nn.Module | None:
    """The innermost module around all layers that takes one. Layers get it in other forms."""
    lists = [at for at, m in enumerate(path) if isinstance(m, nn.ModuleList | nn.ModuleDict)]
    around = path[max(lists, default=0) :]
    return next((m for m in around if MASK in inspect.signature(type(m).forward).parameters), None)


class SetRouting:
    """Told of one set's calls. This also works where the router is compiled, or out of sight."""

    def __init__(self, expert_set: ExpertSet, padding: Padding | None) -> None:
        self.counts = TokenCounts(len(expert_set.placement.owners))
        self.kind = getattr(expert_set, "kind", "loop")
        self._padding = padding
        # Tensor-parallel ranks see the same choices, though each sends only its share.
        self._is_first = expert_set.tensor is None or expert_set.tensor.channel.rank == 0
        self._has_index = False

    def chosen(self, signature: Routed, call: Arguments) -> None:
        """Before a call that has an index. In a recomputation, puts the first pass's there."""
        tape, is_counted, current = tape_for(self), is_training_pass(), _current.get()
        self._has_index = True
        if tape is None and not is_counted and current is None:
            return
        key = signature.index.key
        with without_dispatch_modes():
            if current is not None:
                current.choices.note_use(call[key])
            if tape is not None:
                call[key] = TapeReader(tape).first(call[key].shape, call[key])
            index = call[key].reshape(-1, signature.top_k)
            if is_counted:
                self.count(index, current.choices.shape if current else None)
            if current is not None and self in current.router.sets.values():
                weights = [call[slot.key] for slot in signature.having(Role.SLOT)]
                current.called[self] = index, weights

    def sent(self, loads: Iterable[tuple[int, int]]) -> None:
        """In an exchange: pairs of an expert and the rows that this rank has for it."""
        if self._has_index or not is_training_pass():
            return
        if (current := _current.get()) is not None and self in current.router.sets.values():
            current.sent.setdefault(self, []).extend(loads)
        else:
            self.counts.add_sent(loads)

    def count(self, index: Tensor, shape: tuple[int, ...] | None) -> None:
        if self._is_first:
            real = self._padding.real(len(index), shape) if self._padding else None
            self.counts.add_chosen(index, real)


class Router:
    """Hooks the module in whose call a block's experts are chosen: the block, or its caller."""

    def __init__(self, scope: nn.Module, boundary: Boundary, padding: Padding | None) -> None:
        self.scope = scope
        self.sets: dict[ExpertSet, Any] = {}
        self.recorded: list[Tensor] | None = None
        self.route: Route | None = None
        self._boundary, self._padding = boundary, padding
        scope.register_forward_pre_hook(self._enter, with_kwargs=True)
        scope.register_forward_hook(self._leave, always_call=True)

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or compiler_callback():
            return
        if (outer := _current.get()) is not None and outer.router is self:
            outer.close()  # An interrupt, which calls no hook, ended it.
        tape = tape_for(self)
        is_counted = is_training_pass() and self._counts_by_choices()
        is_asked = (self.recorded is not None or self.route is not None) and not is_in_backward()
        if tape is not None or is_counted or is_asked or outer is not None:
            Pass(self, _token_shape((*args, *kwargs.values())), tape, is_counted, is_asked)

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if (current := _current.get()) is not None and current.router is self:
            current.close()
            if output is not None:  # Or it has raised.
                with without_dispatch_modes():
                    current.finish()

    def _counts_by_choices(self) -> bool:
        """Whether neither an index nor the rows that are sent will tell the real tokens' loads."""
        kinds = {routing.kind for routing in self.sets.values()}
        chooser = self._boundary.chooser
        if "dense" in kinds or (chooser is not None and chooser.is_gathering()):
            return True
        return kinds != {"routed"} and self._padding is not None and self._padding.is_padded()

    def check_followed(self) -> None:
        if _current.get() is None and any(tape.route is not None for tape in tapes_left(self)):
            self.refuse(
                "it is recomputed as compiled code, which cannot replay its routing",
                "Run the backward pass inside `with epweave.replay_routing` too",
            )

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        label = self._boundary.label
        self._boundary.layout.channel.fail(label, refusal(label, cause, remedy), wait=False)


class Pass:
    def __init__(
        self,
        router: Router,
        shape: tuple[int, ...] | None,
        tape: Tape | None,
        is_counted: bool,
        is_asked: bool,
    ) -> None:
        self.router, self._tape = router, tape or Tape()
        self.called: dict[SetRouting, tuple[Tensor, list[Tensor]]] = {}
        self.sent: dict[SetRouting, list[tuple[int, int]]] = {}
        self._is_counted, self._is_asked = is_counted, is_asked
        self._route = router.route if is_asked else None
        self._checkpoints = first_passes() if self._route else []
        sizes = {routing.counts.experts for routing in router.sets.values()}
        self.choices = Choices(sizes, shape)
        is_replayed = self._route is not None or self._tape.route is not None
        watcher = Watcher(
            max(sizes),
            TapeReader(tape) if tape else None,
            self.choices if is_counted or is_asked or is_replayed else None,
            self._route_for if is_replayed else None,
        )
        self._open = contextlib.ExitStack()
        self._open.callback(_current.set, _current.get())
        self._open.enter_context(unwatched())  # By the pass of a block around this one.
        self._open.enter_context(watcher)
        _current.set(self)

    def close(self) -> None:
        self._open.close()

    def _route_for(self, rows: int) -> Tensor:
        if self._route is not None and first_passes() != self._checkpoints:
            self.router.refuse(
                "it checkpoints its router by itself, so a recomputation would not be replayed",
                "Checkpoint the whole block or layer instead",
            )
        if self._tape.route is None:
            assert self._route is not None
            self._tape.route = self._route.take(self._shape_of(rows))
        return self._tape.route

    def _shape_of(self, rows: int) -> tuple[int, ...]:
        shape = self.choices.shape
        return shape if shape is not None and torch.Size(shape).numel() == rows else (rows,)

    def finish(self) -> None:
        picked = self.choices.index()
        sizes = [routing.counts.experts for routing in self.router.sets.values()]
        for routing in self.router.sets.values():
            is_known = picked is not None and routing.counts.experts == max(sizes)
            if self._is_counted and is_known and routing not in self.called:
                routing.count(picked, self.choices.shape)
            else:
                routing.counts.add_sent(self.sent.get(routing, ()))
        if not self._is_asked:
            return
        calls = list(self.called.values())
        # A router may choose by a table or in a kernel. Its choice can then only be checked.
        index = calls[0][0] if picked is None and len(calls) == len(sizes) == 1 else picked
        if index is None or self.choices.is_ambiguous:
            self.router.refuse(
                "its routing cannot be recorded or replayed, since it does not choose its experts "
                "by one top-k, or by argmax",
                "Name the other blocks in record_routing, and give replay_routing None for this",
            )
        if self._route is not None:
            for each, weights in [(index, []), *calls]:
                self._check(self._route_for(len(index)).to(index.device), each, weights)
        if self.router.recorded is not None:
            shape = *self._shape_of(len(index)), index.shape[1]
            self.router.recorded.append(index.to(torch.int64, copy=True).view(shape))

    def _check(self, route: Tensor, index: Tensor, weights: Sequence[Tensor]) -> None:
        """The router may go on to drop a choice, by its weight or by an index out of range."""
        if route.shape != index.shape:
            self.router.refuse(
                f"its choices have the shape {tuple(index.shape)}, and those of its route "
                f"{tuple(route.shape)}",
                "Give each token as many experts as the router chooses",
            )
        experts = max(routing.counts.experts for routing in self.router.sets.values())
        is_other = (index[:, :, None] != route[:, None]).all(2) & (index >= 0) & (index < experts)
        for each in weights:
            is_other &= each.reshape(index.shape) != 0
        if (is_other & (route >= 0).all(1, keepdim=True)).any():
            self.router.refuse(
                "its routing cannot be replayed: it went on to use other experts than the route's",
                "Check the route's numbers, or give None as this block's route to leave it alone",
            )


def _token_shape(arguments: Iterable[Any]) -> tuple[int, ...] | None:
    hidden = (a for a in arguments if isinstance(a, Tensor) and a.is_floating_point())
    return next((tuple(a.shape[:-1]) for a in hidden if a.dim() > 1), None)


def routers_of(model: nn.Module) -> Iterator[tuple[str, Router]]:
    for name, module in model.named_modules():
        if ROUTER in vars(module):
            yield name, vars(module)[ROUTER]
