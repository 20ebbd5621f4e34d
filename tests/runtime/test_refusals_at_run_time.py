"""What the runtime refuses. Each test raises on every rank, so none of them was left waiting."""

import copy
import pickle
import subprocess
import sys
import types

import pytest
import torch
import torch.distributed as dist
from parity import assert_matches_one_process, by_hand, tokens, ways_of
from torch import nn

import epweave

stacked, loops = by_hand("stacked_calls"), by_hand("loops")


def refused(pattern):
    return pytest.raises(epweave.ExpertParallelError, match=pattern)


def batch():
    return tokens(dist.get_rank(), 2, 5, 12)


def test_the_package_imports_without_torch():
    code = "import sys; sys.modules['torch'] = None; import epweave; epweave.ExpertParallelError"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_model_that_was_not_rewritten_is_told_what_to_run():
    class Model(nn.Module):
        pass

    with refused(r"Model: no block .* Run `epweave rewrite .*test_refusals_at_run_time\.py`"):
        epweave.parallelize(Model())


def test_no_process_group():
    with refused("torchrun"):
        epweave.parallelize(loops.Loop())


def test_a_model_that_is_not_parallel():
    with refused("Loop: it is not parallel"):
        epweave.reduce_gradients(loops.Loop())


def _cannot_be_sliced(case):
    torch.manual_seed(0)
    model = stacked.Block(getattr(stacked, case)()).requires_grad_(case != "ChangesInput")
    with refused(r"Block: it would have to gather.*Or leave out gather=False"):
        epweave.parallelize(copy.deepcopy(model), gather=False)(tokens(0, 2, 150, 12))
    assert_matches_one_process(model, lambda model, rank: model(tokens(rank, 2, 150, 12)))
    assert ways_of(model) == {"gather"}


@pytest.mark.parametrize("case", [cls.__name__ for cls in stacked.WRONG])
def test_modules_that_slicing_would_change_are_gathered(two_ranks, case):
    two_ranks.run(_cannot_be_sliced, case)


class Reader(stacked.Block):
    """As a subclass in another file, which the rewriter does not see."""

    def forward(self, x):
        return super().forward(x) * self.read(self.experts.up)


def _reading_the_weights():
    for read in (torch.norm, lambda w: w[3].sum(), lambda w: (2 * w).std() / w.shape[0]):
        torch.manual_seed(0)
        model = Reader(stacked.Plain())
        model.read = read
        assert_matches_one_process(model, lambda model, rank: model(tokens(rank, 2, 5, 12)))


def test_a_block_that_reads_its_experts_gets_the_whole(two_ranks):
    two_ranks.run(_reading_the_weights)


class Sharing(loops.Loop):
    def forward(self, x):
        return super().forward(x) + self.shared(x)


def _tied_to_dense():
    torch.manual_seed(0)
    model = Sharing()
    model.shared = model.experts[0]
    assert_matches_one_process(model, lambda model, rank: model(tokens(rank, 5, 12)))


def test_an_expert_may_also_be_a_part_of_the_dense_model(two_ranks):
    two_ranks.run(_tied_to_dense)


def _none_entry(block):
    block.experts[0] = None


def _own_ep_size(block):
    block.ep_size = 2


def _newer_format(block):
    block.__class__ = type("Loop", (loops.Loop,), {"_ep_format": 4, "_ep_regions": ()})


def _hub_kernel(block):
    block.forward = types.MethodType(lambda self, x: x, block)


def _tied_across_ranks(block):
    block.experts[5][0].weight = block.experts[0][0].weight


def _refused_on_one_rank(spoil, pattern):
    block = loops.Loop()
    if dist.get_rank() == 1:
        spoil(block)
    with refused(f"Loop.*{pattern}"):
        epweave.parallelize(block)
    assert not block.ep_enable
    assert isinstance(block.experts[2], nn.Sequential)
    assert isinstance(block.experts[3], nn.Sequential)


@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (_none_entry, "some experts are None"),
        (_own_ep_size, "of its own"),
        (_newer_format, "newer epweave"),
        (_hub_kernel, "`forward` was replaced"),
        (_tied_across_ranks, "placed on other ranks"),
    ],
)
def test_parallelize_refuses_and_leaves_the_model_whole(two_ranks, spoil, pattern):
    two_ranks.run(_refused_on_one_rank, spoil, pattern)


def _bad_arguments():
    with refused("does not divide"):
        epweave.parallelize(loops.Loop(), ep_size=3)
    with refused("no executor 'fast'"):
        epweave.parallelize(loops.Loop(), executor="fast")
    with refused("ranks differ"):
        epweave.parallelize(loops.Loop(4 + dist.get_rank()))


def test_bad_arguments(two_ranks):
    two_ranks.run(_bad_arguments)


def _misuse_afterwards():
    listed = epweave.parallelize(loops.Loop())
    with refused("Loop: it is already parallel"):
        epweave.parallelize(listed)
    with refused("Loop: .*cannot be pickled"):
        pickle.dumps(listed._ep_boundary)

    block = epweave.parallelize(stacked.Block(stacked.Plain()))
    block.experts = stacked.Plain()
    with refused("Block: its experts were replaced"):
        block(batch())


def test_misuse_after_parallelize(two_ranks):
    two_ranks.run(_misuse_afterwards)


class _ChangesInput(nn.Linear):
    def forward(self, x):
        return super().forward(x.relu_())


class _ReturnsGenerator(nn.Linear):
    def forward(self, x):
        return (row for row in super().forward(x))


class _Fails(nn.Linear):
    def forward(self, x):
        raise ValueError("the expert's own error")


def _call_last(block, calls, x):
    return calls.map([(block.experts[-1], x.clone(), None)])


def _bad_expert(cls, pattern, mode):
    block = epweave.parallelize(loops.Scripted(_call_last, expert=lambda: cls(12, 12)))
    with mode(), pytest.raises((epweave.ExpertParallelError, ValueError), match=pattern):
        block(batch())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("cls", "pattern"),
    [
        (_ChangesInput, "Scripted .*changed its input"),
        (_ReturnsGenerator, "Scripted .*returned something that cannot be sent"),
        (_Fails, "the expert's own error"),
    ],
)
def test_an_error_in_one_expert_reaches_every_rank(two_ranks, cls, pattern, mode):
    two_ranks.run(_bad_expert, cls, pattern, mode)


def _change_after_add(block, calls, x):
    calls.add(block.experts[0], x)
    if dist.get_rank() == 1:
        x.zero_()
    return [y for y, _ in calls.exchange()]


def _input_changed():
    block = epweave.parallelize(loops.Scripted(_change_after_add))
    with refused("Scripted .*changed in place later"):
        block(batch())
    with torch.inference_mode():  # Changes are not counted here, so the input is copied instead.
        (y,) = block(batch())
        assert y.std((0, 1)).min() > 0


def test_an_input_changed_between_add_and_exchange(two_ranks):
    two_ranks.run(_input_changed)


def _guard(mode):
    with mode():
        x, notes = batch(), []
        cases = [
            ((x,), (x[0],), "tensor"),
            (([{"a": (x,)}],), (x.view(-1),), "tensor"),
            ((notes,), ({"b": notes},), "list"),
            ((x, nn.Identity(), 3, x[:0], ()), (x.clone(), 3, x[:0], (), []), None),
        ]
        for reads, writes, shared in cases:

            def script(block, calls, x, reads=reads, writes=writes):
                if dist.get_rank() == 0:
                    calls.guard(reads=reads, writes=writes)
                return x

            block = epweave.parallelize(loops.Scripted(script))
            if shared:
                with refused(f"Scripted .*writes to a {shared}"):
                    block(x)
            else:
                assert torch.equal(block(x), x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_guard_finds_shared_storage_and_containers(two_ranks, mode):
    two_ranks.run(_guard, mode)


def _out_of_step():
    model = epweave.parallelize(nn.ModuleList([loops.Loop(), stacked.Block(stacked.Plain())]))
    with refused(r"out of step: ranks \[0\] are at Loop \(0\).* Block \(1.experts\)"):
        model[dist.get_rank()](batch())

    outputs = [model[0](batch()) for _ in range(2)]
    with refused("out of step.*backward"):
        outputs[dist.get_rank()].sum().backward()
    output = model[1](batch())
    with refused("out of step.*backward.*reduce_gradients"):
        output.sum().backward() if dist.get_rank() == 0 else epweave.reduce_gradients(model)
    # The group is still usable.
    assert_matches_one_process(loops.Loop(), lambda model, rank: model(tokens(rank, 4, 12)))


def _seeded(function):
    torch.manual_seed(0)
    function()


def test_ranks_out_of_step_get_an_error_and_not_garbage(two_ranks):
    two_ranks.run(_seeded, _out_of_step)
