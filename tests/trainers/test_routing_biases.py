"""`bias_update_rate`, against the recipe on one process."""

import pytest
import torch
import torch.distributed as dist
from hub_models import arguments, with_sgd
from runs import launched, sequences

import epweave

RATE, STEPS = 1e-3, 4


def _model(dtype):
    import transformers

    config = transformers.Glm4MoeConfig(
        vocab_size=32,
        hidden_size=16,
        moe_intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        n_routed_experts=6,
        num_experts_per_tok=2,
        first_k_dense_replace=0,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.Glm4MoeForCausalLM(config)
    gate = model.model.layers[0].mlp.gate
    gate.e_score_correction_bias = torch.full((6,), 1.5, dtype=dtype)
    return model, gate


def _padded(count):
    mask = (torch.arange(6) < 2 + torch.arange(count)[:, None] % 3).long()
    ids = torch.stack(sequences(count)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def _by_the_recipe(batch):
    (model, gate), chosen = _model(torch.float32), []
    gate.register_forward_hook(lambda _, __, result: chosen.append(result[-1]))
    for _ in range(STEPS):
        model(**batch)
        load = chosen[-1][batch["attention_mask"].flatten() > 0].flatten().bincount(minlength=6)
        gate.e_score_correction_bias += RATE * torch.sign(load.float().mean() - load)
    return gate.e_score_correction_bias


@launched()
def _trains(folder, sharded):
    from epweave.integrations.transformers import Trainer

    (model, gate), batch = _model(torch.float32), _padded(8)
    if sharded:
        epweave.fully_shard(epweave.parallelize(model))
    rows = [{key: value[n] for key, value in batch.items()} for n in range(8)]
    settings = {"eval_strategy": "steps", "gradient_checkpointing": True, "save_strategy": "no"}
    options = {"bias_update_rate": RATE, "rebalance_every": 2, "eval_dataset": rows[:1] * 8}
    trainer = with_sgd(Trainer(model, arguments(folder, **settings), train_dataset=rows, **options))
    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": 0}
    trainer.train()
    assert (gate.e_score_correction_bias != 1.5).any()
    torch.testing.assert_close(gate.e_score_correction_bias, _by_the_recipe(batch))


@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "fully_shard"])
def test_only_real_tokens_of_training_move_the_bias(two, tmp_path, sharded):
    two.run(_trains, tmp_path, sharded)


@launched()
def _in_sixteen_bits():
    from epweave.integrations.accelerate import Accelerator

    (model, gate), batch = _model(torch.bfloat16), _padded(8)
    accelerator = Accelerator(cpu=True, bias_update_rate=RATE)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    own = {key: value.chunk(2)[dist.get_rank()] for key, value in batch.items()}
    for _ in range(STEPS):
        accelerator.backward(model(**own).loss)
        optimizer.step()
    assert (gate.e_score_correction_bias != 1.5).any()


def test_steps_too_small_for_the_type_add_up(two):
    two.run(_in_sixteen_bits)
