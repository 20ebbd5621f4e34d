"""The examples of docs/balancing.md, on DeepSeek-V3."""

import torch
import torch.distributed as dist
from manual import blocks
from test_features import _model

import epweave


def _balances(examples):
    model = _model("deepseek_v3").train()
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias[:4] += 1
    epweave.parallelize(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    ids = torch.arange(3, 35)[None] + 32 * dist.get_rank()
    for example in examples:
        model(ids, labels=ids).loss.backward()
        exec(example, globals() | {"model": model, "optimizer": optimizer, "step": 100})
    block = model.model.layers[0].mlp
    assert (block.gate.e_score_correction_bias[4:] == 1e-3).all()
    assert sum(expert < 4 for expert in epweave.local_experts(block)) < 4
    assert model(ids, labels=ids).loss.isfinite()
    return block.gate.e_score_correction_bias.tolist()


def test_the_examples(unedited):
    first, second = unedited("5.17").run(_balances, blocks("docs/balancing.md", "python"))
    assert first == second
