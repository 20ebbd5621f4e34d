"""A script's hooks on an expert's gradient. Under DDP, they see this rank's own, and all of it.

Only a gathered block has that gradient, and only before it is summed. So the hooks are run there,
and not by autograd, which would give them the mean, and on a listed expert's owner alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.training import gradient_hooks
from .._probes.reach import is_foreign


def take_over_hooks(parameter: Tensor) -> bool:
    """Returns whether the script has any hook on it. Their handles still remove them."""
    before, after = gradient_hooks(parameter)
    for key, hook in before.items():
        if is_foreign(hook) and not _is_taken(hook):
            before[key] = functools.partial(_skip, hook)
    return any(map(is_foreign, (*before.values(), *after.values())))


def through_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    for taken in filter(_is_taken, list(gradient_hooks(parameter)[0].values())):
        if (changed := taken.args[0](gradient)) is not None:
            gradient = changed
    return gradient


def _skip(_hook: Callable[..., Any], _gradient: Tensor) -> None:
    pass


def _is_taken(hook: Any) -> bool:
    return getattr(hook, "func", None) is _skip
