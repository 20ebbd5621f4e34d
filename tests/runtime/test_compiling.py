"""Compilations do not grow with the layers, and no sharded tensor enters a graph."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from meshes import simple
from parity import assert_close
from torch._dynamo.utils import counters

import epweave


def compilations(model, *args, **kwargs):
    """Of frames and of graphs, in two passes."""
    graphs = []

    def backend(graph, inputs):
        assert not any(hasattr(each, "to_local") for each in inputs)
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    counters.clear()
    expected = copy.deepcopy(model)(*args, **kwargs)[0]
    compiled = torch.compile(epweave.parallelize(model), backend=backend)
    for _ in range(2):
        assert_close(compiled(*args, **kwargs)[0], expected, "logits")
    return counters["frames"]["total"], len(graphs)


def _fixture(folder, kind):
    ids = torch.arange(32).view(2, 16)
    few, many = (compilations(simple(folder, kind, experts=2, layers=n), ids) for n in (2, 10))
    assert few == many


@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_a_fixture(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_fixture, rewritten_fixtures, kind)


def _with_a_cache():
    import transformers

    def model(layers):
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "hidden_size": 16, "moe_intermediate_size": 8}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        experts = {"num_experts": 4, "num_experts_per_tok": 2}
        config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **sizes, **heads, **experts)
        return transformers.Qwen3MoeForCausalLM(config)

    ids = torch.arange(12).view(2, 6)
    few, many = (compilations(model(n), input_ids=ids, use_cache=True) for n in (2, 12))
    assert few == many
    plain = pickle.loads(pickle.dumps(epweave.parallelize(model(1))))
    assert not any("forward" in vars(module) for module in plain.modules())
    dist.barrier()


def test_a_model_that_indexes_a_cache_by_its_layers(two_ranks):
    two_ranks.run(_with_a_cache)
