"""Blocks aimed at what dispatch assumes. Each is right, and goes the way that is pinned here."""

import cases
import pytest
import torch

import epweave

# Why each gathers. Any other case must dispatch.
GATHERED = {
    "context_on_block_read_by_expert": "the block changes `scale`, which experts read",
    "expert_aux_to_global_list": "the experts change `AUX`",
    "expert_last_aux_collected_by_modules": "the experts change `aux_loss`",
    "helper_other_file_stateful_pair": "the loop calls shares `STATE`",
    "hook_scales_one_expert": "there is a hook",
    "identity_expert_inplace_scale": "changes an expert's result in place",
    "late_state_after_warmup": "the block changes `gain`",
    "lazy_iterable_reads_output": cases.NOT_BATCHED,
    "probe_misses_cap_on_row_norm": "its result changes",
    "setting_named_lora_rank": "lora_rank`, which differs between ranks",
    "slice_of_tensor_offset": cases.NOT_BATCHED,
    "stacked_aux_loss_autoscaler": "the gradient of its argument 2",
    "stacked_capacity_factor_with_floor": "for 1024 rows",
    "stacked_frozen_first_expert": "the gradient of `w`",
    "stacked_quantises_bf16": "a scale taken over the batch",
    "stacked_usage_ema_buffer": "the experts change `usage`",
    "stacked_warmup_coefficient": "its result changes",
    "stepwise_expert_caches_until_reset": "the experts change `prefix`",
    "stepwise_identity_expert": cases.NOT_BATCHED,
    "subclass_same_file_overrides_helper": cases.NOT_BATCHED,
    "task_adapter_per_rank_batch": "active`, which differs between ranks",
    "zero_weight_straight_through": "those zeros may carry a gradient",
}
ERRORS = {
    "forward_ad": "forward-mode derivatives",
    "gradient_penalty_autograd_grad": "differentiated again",
}


@cases.each("exactness")
def test_case(two_ranks, binary, case):
    case.check_way(two_ranks, binary, GATHERED, ERRORS)


@pytest.mark.parametrize("name", [n for n, why in GATHERED.items() if why == cases.NOT_BATCHED])
def test_a_loop_that_may_not_gather_runs_stepwise(two_ranks, binary, name):
    assert cases.Case("exactness", name).check(two_ranks, binary, gather=False).way == "stepwise"


def _in_memory(folder):
    torch.manual_seed(0)
    return epweave.describe(epweave.parallelize(cases.load(folder).Block()))[""].reason


def test_a_loop_that_was_rewritten_in_memory_is_read_too(two_ranks, binary):
    name = "helper_other_file_stateful_pair"
    original, _ = cases.Case("exactness", name).folders(binary)
    assert GATHERED[name] in two_ranks.run(_in_memory, original)[0]
