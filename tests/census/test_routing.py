"""Models of transformers: near ties on recomputation, padding, and continuous batching."""

import copy
import logging
from unittest import mock

import torch
import torch.distributed as dist
from parity import assert_close, tokens
from test_features import _model
from torch.utils.checkpoint import checkpoint

import epweave


def _recomputed():
    """Two of the first rank's tokens trade experts. No gradient may change for that."""
    block, rank = epweave.parallelize(_model()).model.layers[0].mlp, dist.get_rank()

    def gradient(flips):
        choices = [torch.tensor([[0, 1], [6, 7]])] * 2
        choices[0] = choices[0].flip([0] if flips else [])

        def near_tie(_, __, result):
            return *result[:-1], result[-1].index_put([torch.tensor([2, 20])], choices.pop())

        x = tokens(rank, 1, 24, 32).requires_grad_()
        with block.gate.register_forward_hook(near_tie):
            checkpoint(block, x, use_reentrant=False).square().sum().backward()
        assert not choices
        return x.grad

    assert_close(gradient(flips=rank == 0), gradient(flips=False), "input gradient")


def test_a_recomputed_router_that_swaps_two_tokens(unedited):
    unedited("5.17").run(_recomputed)


def _padded():
    model, chosen, name = _model("glm4_moe").train(), [], "model.layers.1.mlp"
    mask = torch.arange(12) < torch.tensor([12, 4, 7, 3])[:, None]
    ids = torch.arange(3, 51).view(4, 12).where(mask, 1)
    experts = model.get_submodule(name).experts
    with experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1])):
        model(ids, attention_mask=mask)
    epweave.parallelize(model).gradient_checkpointing_enable()
    ids, own = ids.chunk(2)[dist.get_rank()], mask.chunk(2)[dist.get_rank()]
    model(ids, attention_mask=own).logits.sum().backward()
    with torch.no_grad():
        model(ids, attention_mask=own)
    expected = chosen[0][mask.flatten()].flatten().bincount(minlength=8)
    assert epweave.expert_loads(model)[name].tolist() == expected.tolist()


def test_padding_and_validation_do_not_steer_the_bias(unedited):
    unedited("5.17").run(_padded)


def _batched():
    import transformers

    reference, rank = _model().eval(), dist.get_rank()
    model = epweave.parallelize(copy.deepcopy(reference))
    room = {"num_blocks": 16, "block_size": 16, "max_batch_tokens": 64}

    def answers(model, prompts, length):
        done = model.generate_batch(
            (torch.arange(3, 3 + 5 * prompts).view(prompts, 5) + rank).tolist(),
            transformers.GenerationConfig(max_new_tokens=length, eos_token_id=-1, pad_token_id=0),
            transformers.ContinuousBatchingConfig(**room),
        )
        return [result.generated_tokens for result in done.values()]

    with mock.patch.object(logging.getLogger("epweave"), "warning") as went_alone:
        for prompts, length in ((2, 3 + 5 * rank), (3 * rank, 4)):
            got = answers(model, prompts, length)
            assert [*map(len, got)] == [length] * prompts
            assert got == answers(reference, prompts, length)
            dist.barrier()
    went_alone.assert_not_called()


def test_generate_batch_with_answers_of_different_lengths(unedited):
    unedited("5.17").run(_batched)
