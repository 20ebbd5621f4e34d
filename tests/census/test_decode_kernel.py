"""Off the CPU, `generate` switches to a kernel that copies an expert's weights for each row."""

import copy
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from parity import assert_close

import epweave


def _one_decodes_while_the_other_prefills():
    import tiny
    from transformers.integrations import moe

    model = tiny.tiny_model("qwen3_moe").eval()
    model.set_experts_implementation("grouped_mm")
    reference = copy.deepcopy(model)
    epweave.parallelize(model)
    rank, rows = dist.get_rank(), []

    def batched(experts, x, *args):
        if isinstance(experts.down_proj, torch.nn.Parameter):  # And so not a probe's copy.
            rows.append(len(x))
        return moe.batched_mm_experts_forward(experts, x, *args)

    spied = mock.patch.dict(moe.ExpertsInterface._global_mapping, batched_mm=batched)
    with warnings.catch_warnings(), spied, torch.no_grad(), epweave.join(model):
        warnings.simplefilter("error", epweave.ExpertParallelWarning)
        for step, lengths in enumerate([(3, 3), (1, 40), (1, 1), (1, 1)]):
            if step == 1 + rank:
                model.set_experts_implementation("batched_mm")
            ids = torch.arange(3, 3 + lengths[rank])[None] + rank
            assert_close(model(ids).logits, reference(ids).logits, "logits", 1e-4)
    assert rows
    assert max(rows) <= model.config.num_experts


def test_another_ranks_prompt_is_not_served_by_the_kernel_for_decoding(unedited):
    unedited("5.17").run(_one_decodes_while_the_other_prefills)
