"""What transformers adds around a model: generate, experts implementations and checkpointing."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_matches_one_process

import epweave

# Stacked experts in one release and a ModuleList in the other.
each_release = pytest.mark.parametrize("number", ["5.17", "4.57"])


def _model(folder="qwen3_moe", **changes):
    import tiny

    return tiny.tiny_model(folder, **changes)


def _run(model, rank):
    import tiny

    return model(**tiny.inputs(model, rank))


def _generate():
    model = _model()
    model.generation_config.eos_token_id = None
    reference = copy.deepcopy(model)
    epweave.parallelize(model)
    rank = dist.get_rank()
    prompt = torch.arange(3, 8 + rank)[None]
    for options in (
        {"max_new_tokens": 2 + 6 * rank},
        {"max_new_tokens": 8 - 6 * rank, "num_beams": 2},
        {"max_new_tokens": 1 + rank, "use_cache": False},
    ):
        expected = reference.generate(prompt, **options)
        assert expected.shape[1] == prompt.shape[1] + options["max_new_tokens"]
        assert torch.equal(model.generate(prompt, **options), expected)


@each_release
def test_generate_when_ranks_stop_at_different_lengths(release, number):
    release(number).ranks.run(_generate)


def _implementation(folder, name):
    model = _model(folder)
    model.set_experts_implementation(name)
    model, _ = assert_matches_one_process(model, _run)
    assert model.config._experts_implementation == name


@pytest.mark.parametrize("folder", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("name", ["eager", "batched_mm", "grouped_mm"])
def test_each_experts_implementation(release, folder, name):
    release("5.17").ranks.run(_implementation, folder, name)


def _rows_given_to_batched_mm():
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    model, real = _model(), ALL_EXPERTS_FUNCTIONS["batched_mm"]
    model.set_experts_implementation("batched_mm")
    ALL_EXPERTS_FUNCTIONS["batched_mm"] = spy = mock.Mock(side_effect=real)
    try:
        _run(epweave.parallelize(model), dist.get_rank())
    finally:
        del ALL_EXPERTS_FUNCTIONS["batched_mm"]
    own = set(model.modules())
    rows = {len(call.args[1]) for call in spy.call_args_list if call.args[0] not in own}
    assert rows == {2}


def test_a_probe_does_not_copy_weights_for_each_row(release):
    release("5.17").ranks.run(_rows_given_to_batched_mm)


def _checkpointed(reentrant):
    def run(model, rank):
        import tiny

        batch = tiny.inputs(model, rank)
        output = model(**batch, labels=batch["input_ids"], output_router_logits=True)
        return output.loss, output.aux_loss

    model = _model().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches_one_process(model, run)


@each_release
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_the_aux_loss(release, number, reentrant):
    release(number).ranks.run(_checkpointed, reentrant)


def _training_path():
    assert_matches_one_process(_model("qwen3_vl_moe").train(), _run)


def test_a_module_with_another_path_for_training(release):
    release("4.57").ranks.run(_training_path)


def _vision_on_one_rank():
    import tiny

    model = _model("ernie4_5_vl_moe")
    batch = tiny.inputs(model, dist.get_rank())
    batch["moe_mm_token_type_ids"] = batch["moe_mm_token_type_ids"] * dist.get_rank()
    expected = model(**batch)[0]
    epweave.parallelize(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**batch)[0], expected)
    with pytest.raises(epweave.ExpertParallelError, match=r"out of step.*vision_moe"):
        model(**batch)[0].sum().backward()


def test_a_block_that_runs_only_for_vision_tokens(release):
    release("5.17").ranks.run(_vision_on_one_rank)
