"""Builds transformers' models on the meta device, and writes down what a plan must say of each.

Run as `meta_models.py BINARY OUT CASES` under either pinned release. CASES is JSON, from each
folder of transformers to the changes that its default config needs.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from copies import explained
from tiny import modeling

from epweave._ranks.placement import Placement
from epweave._sharding.listed_weights import ListedWeights
from epweave._sharding.stacked_weights import StackedWeights

ENDINGS = ["ForCausalLM", "ForConditionalGeneration", "Diffusion", "Backbone", "Model", ""]


def model_class(module):
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, transformers.PreTrainedModel)
        if value.__module__ == module.__name__ and "PreTrained" not in value.__name__
    ]

    def preference(cls):
        return [cls.__name__.endswith(end) for end in ENDINGS].index(True), len(cls.__name__)

    return min(classes, key=preference)


def truth(model, blocks):
    """The blocks, and the parameters that the runtime would shard."""
    regions = {block["class"]: block["regions"] for block in blocks}
    boundaries, sharded = [], {}
    for name, module in model.named_modules():
        own = [r for cls in type(module).__mro__ for r in regions.get(cls.__name__, [])]
        own = [
            r for r in own if not r["experts"] or getattr(module, r["experts"], None) is not None
        ]
        for region in own:
            experts = module.get_submodule(region["experts"])
            if region["kind"] == "loop":
                weights = ListedWeights(experts, name, is_block=experts is module)
            else:
                weights = StackedWeights(experts, name)
            for _, tensor, _ in weights.claims(Placement.even(weights.runs, 1)):
                if isinstance(tensor, torch.nn.Parameter):
                    sharded[id(tensor)] = tensor.numel()
        if own:
            boundaries.append([name, type(module).__name__, own[0]["kind"], sum(weights.runs)])
    total = sum(parameter.numel() for parameter in model.parameters())
    return {"boundaries": boundaries, "expert": sum(sharded.values()), "total": total}


def describe(binary, out, folder, changes):
    module = modeling(folder)
    cls = model_class(module)
    config = cls.config_class(**changes)
    config.architectures = [cls.__name__]
    config.save_pretrained(out)
    with torch.device("meta"), no_init_weights():
        model = cls(cls.config_class.from_pretrained(out))
    model.tie_weights()
    facts = truth(model, explained(binary, module.__file__))
    (out / "truth.json").write_text(json.dumps(facts | {"source": module.__file__}))


def no_init_weights():
    if hasattr(transformers.modeling_utils, "no_init_weights"):
        return transformers.modeling_utils.no_init_weights()
    return transformers.initialization.no_init_weights()


if __name__ == "__main__":
    binary, out, cases = sys.argv[1:]
    for folder, changes in json.loads(cases).items():
        describe(binary, Path(out) / folder, folder, changes)
