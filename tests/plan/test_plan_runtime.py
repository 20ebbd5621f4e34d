"""Plans against the runtime: its memory, its traffic, and its results."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_matches_one_process, assert_same_state, tokens
from ranks import Ranks

import epweave
from epweave._ranks.transport import Transport

TOKENS = 2048


@pytest.fixture(scope="module")
def four_ranks():
    with Ranks(4, preload=["pytest", "parity"]) as ranks:
        yield ranks


def _build(folder):
    spec = importlib.util.spec_from_file_location("decoder", folder / "decoder.py")
    module = sys.modules["decoder"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.manual_seed(0)
    return module.Decoder(module.Settings(**json.loads((folder / "config.json").read_text())))


def _measure(folder, plan):
    model = epweave.parallelize(_build(folder), plan=plan)
    training = not plan["prediction"]["inference"]
    group_rank = dist.get_rank() % plan["parallel_dims"]["ep_size"]
    exchange, sent = Transport.all_to_all, []

    def counted(transport, inbox, outbox, received, sizes):
        sent.append(outbox[sizes[group_rank] :].nbytes)
        exchange(transport, inbox, outbox, received, sizes)

    with mock.patch.object(Transport, "all_to_all", counted), torch.set_grad_enabled(training):
        output = model(tokens(dist.get_rank(), TOKENS, 64).requires_grad_(training))
        if training:
            output.sum().backward()
    parts = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return sum(part.nbytes for part in parts), sum(sent)


@pytest.mark.parametrize("form", ["routed", "loop", "sorted"])
@pytest.mark.parametrize(
    ("experts", "top_k", "flags"),
    [(8, 2, ["--ep", 4]), (10, 6, ["--ep", 4, "--inference"]), (16, 4, ["--ep", 2])],
)
def test_predictions_hold(four_ranks, model_folder, plan, run_epweave, form, experts, top_k, flags):
    folder = model_folder(form=form, n_experts=experts, top_k=top_k)
    planned = plan(folder, "--world-size", 4, "--tokens", TOKENS, *flags, "-o", "plan.json")
    assert run_epweave("rewrite", "--plan", "plan.json", folder).returncode == 0
    weights, sent = zip(*four_ranks.run(_measure, folder, planned), strict=True)

    prediction = planned["prediction"]
    assert list(weights) == prediction["weights_by_rank"] * (4 // flags[1])
    assert max(weights) == prediction["ranking"][0]["weights"]
    ratio = prediction["ranking"][0]["exchange_sent"] / (sum(sent) / 4)
    print(f"predicted over measured traffic: {ratio:.4f}")
    assert ratio == pytest.approx(1, abs=0.05)


def _train_with_placement(folder, plan):
    model, reference = assert_matches_one_process(
        _build(folder),
        lambda model, rank: model(tokens(rank, 9, 64)),
        parallelize=lambda model: epweave.parallelize(model, plan=plan),
    )
    assert_same_state(model, reference)
    held = plan["boundaries"][0]["experts_by_rank"][dist.get_rank()]
    assert torch.equal(model.layers[1].experts.up.to_local(), reference.layers[1].experts.up[held])


def test_the_runtime_honours_a_balanced_placement(four_ranks, model_folder, plan, run_epweave):
    folder = model_folder()
    loads = {"layers.1": [90, 80, 70, 60, 4, 3, 2, 1]}
    document = {"format": 1, "kind": "epweave-loads", "loads": loads}
    (folder / "loads.json").write_text(json.dumps(document))
    planned = plan(folder, "--ep", 4, "--loads", folder / "loads.json")
    assert planned["imbalance"]["after"] < planned["imbalance"]["before"]
    run_epweave("rewrite", folder)
    four_ranks.run(_train_with_placement, folder, planned)


def _save_stock_model(folder):
    import transformers

    if dist.get_rank() == 0:
        sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "vocab_size": 64}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        experts = {"num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2}
        config = transformers.Qwen3MoeConfig(**sizes, **heads, **experts, initializer_range=0.2)
        transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)


def _compare_with_stock(folder):
    import transformers

    def run(model, rank):
        ids = torch.randint(64, (2, 7 + rank), generator=torch.Generator().manual_seed(rank))
        return model(ids, use_cache=False).logits

    sys.path.append(str(folder))
    copy = importlib.import_module("qwen_ep").Qwen3MoeForCausalLM
    stock = transformers.Qwen3MoeForCausalLM.from_pretrained(folder / "checkpoint")
    model = copy.from_pretrained(folder / "checkpoint")
    assert torch.equal(run(model, 0), run(stock, 0))
    assert_matches_one_process(
        model, run, parallelize=lambda model: epweave.parallelize(model, plan=folder / "plan.json")
    )
    sharded = epweave.from_pretrained(copy, folder / "checkpoint")
    torch.testing.assert_close(run(sharded, dist.get_rank()), run(stock, dist.get_rank()))
    epweave.save_pretrained(sharded, folder / "saved")
    reloaded = transformers.Qwen3MoeForCausalLM.from_pretrained(folder / "saved")
    assert torch.equal(run(reloaded, 0), run(stock, 0))


def test_a_copy_of_qwen3_moe_loads_a_stock_checkpoint(run_epweave, tmp_path):
    package = Path(importlib.util.find_spec("transformers").origin).parent
    with Ranks(2, preload=["pytest", "parity", "transformers.modeling_utils"]) as ranks:
        ranks.run(_save_stock_model, tmp_path / "checkpoint")
        done = run_epweave(
            "plan", "checkpoint", "--source", package, "--ep", "2", "-o", "plan.json"
        )
        assert (done.returncode, done.stderr) == (0, b"")
        source = package / "models/qwen3_moe/modeling_qwen3_moe.py"
        done = run_epweave("rewrite", source, "--plan", "plan.json", "--out", "qwen_ep")
        assert done.returncode == 0, done.stderr
        ranks.run(_compare_with_stock, tmp_path)
