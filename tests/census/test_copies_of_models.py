"""What `parallelize` attaches to a transformers model follows it into a copy."""

import copy

import pytest
import torch
import torch.distributed as dist

import epweave


def _copy_and_initialize(folder):
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    whole = transformers.MixtralForCausalLM(config)
    model = epweave.parallelize(copy.deepcopy(whole))
    twin = copy.deepcopy(model)
    epweave.initialize(model, model._init_weights, seed=1)

    ids = torch.arange(4)[None] + dist.get_rank()
    options = {"max_new_tokens": 3 + dist.get_rank(), "do_sample": False, "pad_token_id": 0}
    assert torch.equal(twin.generate(ids, **options), whole.generate(ids, **options))
    assert not torch.equal(model.generate(ids, **options), whole.generate(ids, **options))
    twin.save_pretrained(folder)
    dist.barrier()
    saved = transformers.MixtralForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(saved.state_dict(), whole.state_dict())

    epweave.fully_shard(twin)
    assert torch.equal(twin.generate(ids, **options), whole.generate(ids, **options))
    twin(ids, labels=ids).loss.backward()
    both = torch.arange(4) + torch.arange(2)[:, None]
    whole(both, labels=both).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 1)
    torch.testing.assert_close(epweave.clip_grad_norm_(twin, 1), norm)


@pytest.mark.parametrize("number", ["5.17", "4.57"])
def test_a_copy_generates_and_shards_by_itself(unedited, number, tmp_path):
    unedited(number).run(_copy_and_initialize, tmp_path)
