"""Stands in for transformers' `from_pretrained`, so that a model with experts arrives sharded."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._compat import transformers as private
from .._errors import NoExpertsError
from .._parallel_model import is_parallel
from .._setup.in_memory import MemoryRewrite
from .hub import base_and_adapter
from .loading import from_pretrained

# From a model's name: keywords for our `from_pretrained`, or None to load it whole.
Arrange = Callable[[str], dict[str, Any] | None]

_is_loading = contextvars.ContextVar("is_loading", default=False)


def has_experts(model: nn.Module) -> bool:
    """Raises if it has some that cannot be made parallel."""
    if is_parallel(model) or (rewrite := MemoryRewrite(model)).has_blocks:
        return True
    with contextlib.suppress(NoExpertsError):
        rewrite.refuse()
    return False


@contextlib.contextmanager
def loading_sharded(arrange: Arrange) -> Iterator[None]:
    base = importlib.import_module("transformers").PreTrainedModel
    stock = vars(base)["from_pretrained"]
    base.from_pretrained = classmethod(functools.partial(load_sharded, stock.__func__, arrange))
    try:
        yield
    finally:
        base.from_pretrained = stock


def load_sharded(
    stock: Callable[..., Any],
    arrange: Arrange,
    cls: Any,
    pretrained_model_name_or_path: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = pretrained_model_name_or_path
    if given is None or _is_loading.get():  # A constructor may load a part of its model.
        return stock(cls, given, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        stack.callback(_is_loading.reset, _is_loading.set(True))
        name, _, hub = base_and_adapter(given, kwargs)
        if not _is_sparse(cls, name, hub, args, kwargs) or (ours := arrange(name)) is None:
            # Only FSDP would fill the other ranks' weights, and a model with experts turns it off.
            if os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("1", "true"):
                stack.callback(os.environ.update, FSDP_CPU_RAM_EFFICIENT_LOADING="true")
            return stock(cls, given, *args, **kwargs)
        shown = importlib.import_module("transformers").utils.logging.is_progress_bar_enabled()
        return from_pretrained(cls, given, progress=shown, **ours, **kwargs)


def _is_sparse(cls: Any, name: str, hub: dict[str, Any], args: Any, kwargs: Any) -> bool:
    """Judged from a model without weights. Does not communicate, and draws no random numbers."""
    config = kwargs.get("config") or name
    try:
        if isinstance(config, str | os.PathLike):
            config = cls.config_class.from_pretrained(config, **hub)
        with torch.random.fork_rng([]), torch.device("meta"):
            config = copy.deepcopy(config)
            private.use_eager_attention(config)
            model = cls(config, *args)
    except Exception:
        return False  # transformers says what is wrong, or knows better how to build it.
    return has_experts(model)
