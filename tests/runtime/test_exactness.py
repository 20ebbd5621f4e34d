"""Blocks aimed at what epweave assumes. Each is right, or loud about the real cause."""

import cases
import pytest
import torch

import epweave

# What each case must say. Any other must be right, or refused by `rewrite`.
SAID = {
    "block_l2_over_parameters": "`Block.l2` reads the experts' weights",
    "context_on_block_read_by_expert": "changes `ctx.scale`, which an expert reads",
    "expert_aux_to_global_list": "`AUX` is used outside the experts",
    "expert_last_aux_collected_by_modules": "`aux_loss` is used outside the experts",
    "forward_ad": "forward-mode derivatives",
    "gradient_penalty_autograd_grad": "differentiated again",
    "helper_other_file_stateful_pair": "changes `STATE['shift']`",
    "identity_expert_inplace_scale": "in place to an expert's result changes `x`",
    "parent_reads_stacked_weight": "`Block.forward` reads the experts' weights",
    "stacked_aux_loss_autoscaler": "the gradient of its argument 2",
    "stacked_capacity_factor_with_floor": "for 1024 rows",
    "stacked_frozen_first_expert": "the gradient of `w`",
    "stacked_quantises_bf16": "a scale taken over the batch",
    "stacked_usage_ema_buffer": "their buffer `usage`",
    "stacked_warmup_coefficient": "cannot be split",
    "stepwise_expert_caches_until_reset": "keeps something of its input until it is reset",
    "stored_weight_references": "`penalised` holds a reference",
    "task_adapter_per_rank_batch": "the experts read `active`",
}


@cases.each("exactness")
def test_case(two_ranks, binary, case):
    kind, text = case.check(two_ranks, binary)
    if case.name in SAID:
        assert SAID[case.name] in text, kind
    else:
        assert kind in (cases.RIGHT, cases.REFUSED), text


def _in_memory(folder):
    torch.manual_seed(0)
    model = epweave.parallelize(cases.load(folder).Block())
    with pytest.warns(epweave.ExpertParallelWarning, match=r"model.py:\d+, the code before"):
        model(torch.randn(5, 8))


def test_a_loop_that_was_rewritten_in_memory_is_watched_too(two_ranks, binary):
    original, _ = cases.Case("exactness", "helper_other_file_stateful_pair").folders(binary)
    two_ranks.run(_in_memory, original)
