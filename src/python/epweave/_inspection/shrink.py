"""Makes a transformers config small, by what its keys are called."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_VOCABULARY = 1024
_LAYERS = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth")
_WIDTH = re.compile(r"hidden_size|d_model|n_embd")
_HEADS = re.compile(r"(num|(en|de)coder)_(attention_)?heads|n_heads?")
_CEILINGS = [
    (r"\w*(intermediate_size\w*|ffn_hidden_size|ffn_dim|expert_dim)|d_ff", 48),
    # A test holds these two to the planner's names, in rules/plan/keys.toml.
    (r"(moe_)?n(um)?_(local_|routed_)?experts?", 8),
    (r"(n(um)?_)?experts?_per_tok(en)?|moe_(k|top_?k)|topk", 2),
    (r"(top_k|n_activated|num_selected)_experts", 2),
    (r"zero_expert_num|n_group|num_expert_group", 2),
    (r"topk_group", 1),
    (r"vocab_size\w*", _VOCABULARY),
    (r"\w*(dropout|pdrop|layerdrop)\w*", 0.0),
]
# Only where the width shrinks too.
_NARROW_CEILINGS = [(r"num_\w*(key_value|kv)_heads|kv_n_heads", 2), (r"\w+_lora_rank", 32)]


def smaller_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From the smallest on. A model may need more layers to have a MoE block, or its own width."""
    for narrow in (True, False):
        for layers in (2, 4, 8):
            yield _shrunk(config, layers, narrow)


def _shrunk(config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
    def first(pattern: re.Pattern[str]) -> Any:
        return next((v for k, v in config.items() if pattern.fullmatch(k) and type(v) is int), None)

    depth, width, heads = first(_LAYERS), first(_WIDTH), first(_HEADS)
    ceilings = [*_CEILINGS, (_LAYERS.pattern, layers)]
    if narrow and width and heads:  # Each head keeps its size, which rotary settings depend on.
        # Where heads do not divide the width, kernels still want whole groups of eight.
        narrowed = 2 * width // heads if width % heads == 0 else 8 * (width // heads // 4 + 1)
        ceilings += [*_NARROW_CEILINGS, (_HEADS.pattern, 2), (_WIDTH.pattern, narrowed)]
    small = {}
    for key, value in config.items():
        if key == "quantization_config":
            continue
        small[key] = value
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            small[key] = _shrunk(value, layers, narrow)
            continue
        if isinstance(value, list) and len(value) == depth:
            small[key] = value[:layers]
        if re.search("token_(id|index)", key):
            small[key] = _capped(small[key], _VOCABULARY - 1)
        for pattern, ceiling in ceilings:
            if re.fullmatch(pattern, key):
                small[key] = _capped(small[key], ceiling)
    return small


def _capped(value: Any, ceiling: float) -> Any:
    if isinstance(value, list):
        return [_capped(item, ceiling) for item in value]
    return type(value)(min(value, ceiling)) if type(value) in (int, float) else value
