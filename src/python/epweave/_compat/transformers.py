"""Private names of transformers, which is imported only where a model of its own is in use."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import defined_in

_MODELS = "transformers.modeling_utils"


def is_model(model: object) -> bool:
    module = sys.modules.get(_MODELS)
    return module is not None and isinstance(model, module.PreTrainedModel)


@defined_in("transformers.models.auto.auto_factory")
def is_model_class(cls: object) -> bool:
    """A model's class, or one such as AutoModelForCausalLM."""
    bases = getattr(cls, "__mro__", ())
    return any(base.__name__ in ("PreTrainedModel", "_BaseAutoModelClass") for base in bases)


@defined_in(_MODELS)
def from_config(cls: Any, config: Any, **options: Any) -> Any:
    make = cls._from_config if issubclass(cls, nn.Module) else cls.from_config
    return make(config, **options)


@defined_in("transformers.models.auto.auto_factory")
def remote_class(auto: Any, config: Any, trust: bool | None, hub: dict[str, Any]) -> Any:
    """The remote class that `auto` would build, if any. Its `from_config` cannot pin a revision."""
    reference = (getattr(config, "auto_map", None) or {}).get(auto.__name__)
    factory = sys.modules["transformers.models.auto.auto_factory"]
    has_local_code, name = type(config) in auto._model_mapping, config.name_or_path
    if not reference or not factory.resolve_trust_remote_code(trust, name, has_local_code, True):
        return None
    cls = factory.get_class_from_dynamic_module(reference, name, **hub)
    cls.register_for_auto_class(auto_class=auto)
    return factory.add_generation_mixin_to_remote_model(cls)


@defined_in("transformers.configuration_utils")
def use_eager_attention(config: Any) -> None:
    config._attn_implementation = "eager"


@defined_in("transformers.modeling_utils")
def lacks_sdpa(model: nn.Module) -> bool:
    return getattr(model, "_supports_sdpa", None) is False


@defined_in("transformers.configuration_utils", versions=">=5")
def is_choice_of_kernel(attribute: str) -> bool:
    """All give one result, and `generate` switches between them on each rank by itself."""
    return attribute == "_experts_implementation_internal"


@defined_in("transformers.configuration_utils", versions=">=5")
def copies_weights_for_each_row(experts: nn.Module) -> bool:
    configs = (vars(module).get("config") for module in experts.modules())
    return any(getattr(each, "_experts_implementation", None) == "batched_mm" for each in configs)


@defined_in("transformers.configuration_utils", versions=">=5")
@contextlib.contextmanager
def grouping_rows(experts: nn.Module) -> Iterator[None]:
    """For one that `copies_weights_for_each_row`: has it read each expert's weights once."""
    configs = {id(c): c for m in experts.modules() if (c := vars(m).get("config")) is not None}
    with contextlib.ExitStack() as stack:
        for config in configs.values():
            if getattr(config, "_experts_implementation", None) == "batched_mm":
                stack.callback(setattr, config, "_experts_implementation_internal", "batched_mm")
                config._experts_implementation_internal = "grouped_mm"
        yield


@defined_in("transformers.configuration_utils", versions=">=5")
def use_eager_experts(experts: nn.Module) -> None:
    """For a shallow copy of a module: the config that it shares is replaced, and not changed."""
    for module in experts.modules():
        if hasattr(config := vars(module).get("config"), "_experts_implementation"):
            own = vars(module)["config"] = copy.copy(config)
            vars(own)["_experts_implementation_internal"] = "eager"


@defined_in(_MODELS)
def kept_in_fp32(model: Any, *, only_strictly: bool) -> list[str]:
    loosely = () if only_strictly else model._keep_in_fp32_modules or ()
    return [*loosely, *(model._keep_in_fp32_modules_strict or ())]


@defined_in(_MODELS, versions=">=5")
def matches_parts_of_names(model: Any) -> bool:
    """Release 4 matches `kept_in_fp32` with whole components of a key, and 5 with any part."""
    return hasattr(model, "_get_dtype_plan")


@defined_in(_MODELS)
def may_be_missing(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_load_missing or ())


@defined_in(_MODELS)
def may_be_unused(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_load_unexpected or ())


@defined_in("transformers.configuration_utils")
def commit_of(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def may_have_been_loaded(model: Any) -> bool:
    """As against built from a config. Release 4 leaves no sign of which it was."""
    is_4 = sys.modules["transformers"].__version__.startswith("4.")
    return is_4 or conversions_of(model) is not None


@defined_in(_MODELS)
def never_saved(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


@defined_in(_MODELS)
def tied_keys(model: Any) -> list[str]:
    return list(sys.modules[_MODELS]._get_tied_weight_keys(model))


@defined_in(_MODELS)
def is_remote_code(model: Any) -> bool:
    return model._auto_class is not None


@defined_in(_MODELS)
def init_weights(model: Any, module: nn.Module) -> None:
    model._init_weights(module)


@defined_in("transformers.integrations.peft")
def has_own_adapters(model: Any) -> bool:
    """Whether the model added adapters itself, as against being wrapped by a PEFT model."""
    return bool(model._hf_peft_config_loaded)


@defined_in("transformers.core_model_loading", versions=">=5")
def conversions_of(model: Any) -> Any:
    """What loading did to the checkpoint's layout, and saving will undo."""
    return getattr(model, "_weight_conversions", None)


@defined_in("transformers.core_model_loading", versions=">=5")
def set_conversions(model: Any, transforms: list[Any]) -> None:
    model._weight_conversions = transforms


@defined_in(_MODELS, versions="<5")
def renamed_on_load(model: Any, key: str) -> str:
    key = model._fix_state_dict_key_on_load(key)[0]
    for pattern, replacement in model._checkpoint_conversion_mapping.items():
        key, changes = re.subn(pattern, replacement, key)
        if changes:
            break
    return key


@defined_in("transformers.models.auto.auto_factory", _MODELS)
def passed_on_by_auto_class() -> tuple[str, ...]:
    """Keywords of `from_pretrained` that only say where a call came from."""
    return "_from_auto", "_from_pipeline", "_commit_hash", "_fast_init"


@defined_in("transformers.models.auto.auto_factory")
def adapter_found_by_auto_class(keywords: dict[str, Any]) -> str | None:
    return (keywords.get("adapter_kwargs") or {}).get("_adapter_model_path")
