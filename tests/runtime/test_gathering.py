"""A gathered block is plain data parallelism, and holds one layer's experts at a time."""

import copy
import functools
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import mesh_of
from parity import assert_close, assert_matches_one_process, tokens, ways_of
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import epweave
from epweave._boundary import gathered

H, E = 8, 5


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


class Listed(nn.Module):
    """The last expert is never chosen, and the one before it only by longer batches."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(H, E)
        self.experts = nn.ModuleList(Counting(H, H) for _ in range(E))

    def forward(self, x):
        chosen = torch.arange(len(x)) // 3 % (E - 1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = torch.where(chosen == number)[0]
            if len(rows):
                out[rows] += expert(x[rows]).to(out)
        return out * self.gate(x).softmax(-1)[:, :1]


class Normalising(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.w, self.reentrant = nn.Parameter(torch.randn(E, H, H) / 3), reentrant

    def each(self, x):
        return torch.einsum("th,eho->teo", x, self.w).tanh()

    def forward(self, x, index, gates):
        if self.reentrant is None:
            each = self.each(x)
        else:
            each = checkpoint(self.each, x, use_reentrant=self.reentrant)
        chosen = each[torch.arange(len(x))[:, None], index]
        return (chosen * (gates / gates.sum(-1, keepdim=True))[..., None]).sum(1)


class Stacked(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.gate, self.experts = nn.Linear(H, E), Normalising(reentrant)

    def forward(self, x):
        gates, index = self.gate(x).softmax(-1).topk(2)
        return self.experts(x, index, gates)


class Model(nn.Module):
    def __init__(self, kind, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.reentrant = nn.Linear(H, H), reentrant
        self.layers = nn.ModuleList(kind() for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            if self.reentrant is None:
                x = x + layer(x)
            else:
                x = x + checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


each_kind = pytest.mark.parametrize("kind", [Listed, Stacked])
each_checkpointing = pytest.mark.parametrize("reentrant", [None, False, True])


def _matches(kind, reentrant=None, lengths=(4, 11), parallelize=epweave.parallelize):
    model, _ = assert_matches_one_process(
        Model(kind, reentrant),
        lambda model, rank: model(tokens(rank, lengths[rank], H)),
        parallelize=parallelize,
    )
    assert ways_of(model) == {"gather"}


@each_kind
@each_checkpointing
def test_it_matches_one_process(two_ranks, kind, reentrant):
    two_ranks.run(_matches, kind, reentrant)


@each_kind
def test_a_rank_may_have_no_tokens(two_ranks, kind):
    two_ranks.run(_matches, kind, False, (0, 7))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_experts_may_checkpoint_a_part_of_themselves(two_ranks, reentrant):
    two_ranks.run(_matches, functools.partial(Stacked, reentrant))


def _on_a_mesh(kind, is_fully_sharded):
    def parallelize(model):
        epweave.parallelize(model, 2, mesh=mesh_of(dp=4))
        return epweave.fully_shard(model) if is_fully_sharded else model

    _matches(kind, None, (2, 4, 11, 5), parallelize)


@each_kind
@pytest.mark.parametrize("is_fully_sharded", [False, True])
def test_with_replicas(four_ranks, kind, is_fully_sharded):
    four_ranks.run(_on_a_mesh, kind, is_fully_sharded)


def _most_held(kind, reentrant, is_frozen):
    model, fetches, most = epweave.parallelize(Model(kind, reentrant)), [], []
    for layer in model.layers:
        layer.experts.requires_grad_(not is_frozen)
    all_gather = gathered.all_gather

    def noted(channel, header, weights):
        wholes = all_gather(channel, header, weights)
        copies = (w for w, weight in zip(wholes, weights, strict=True) if not weight.is_all_here)
        fetches.append([StorageWeakRef(whole.untyped_storage()) for whole in copies])
        most.append(sum(not all(each.expired() for each in fetch) for fetch in fetches))
        return wholes

    with mock.patch.object(gathered, "all_gather", noted):
        loss = model(tokens(dist.get_rank(), 12, H)).sum()
        loss.backward()
    assert all(each.expired() for fetch in fetches for each in fetch)
    return len(most) >= 6, max(most)


@each_kind
@each_checkpointing
@pytest.mark.parametrize("is_frozen", [False, True])
def test_one_layer_is_held_at_a_time(two_ranks, kind, reentrant, is_frozen):
    assert two_ranks.run(_most_held, kind, reentrant, is_frozen) == [(True, 1)] * 2


def _saved_under_autocast():
    def run(model, rank):
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens(rank, 12, H)).float()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(H, H), Listed())
    model, _ = assert_matches_one_process(model, run, tolerance=2e-2)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        run(model, dist.get_rank())
    return shapes.count((H, H))


def test_autocasts_copies_of_other_ranks_experts_are_not_kept(two_ranks):
    assert two_ranks.run(_saved_under_autocast) == [3, 1]


def _uneven(kind, is_joined):
    reference, rank = Model(kind), dist.get_rank()
    model, x = epweave.parallelize(copy.deepcopy(reference)), tokens(rank, 12, H)
    with torch.inference_mode():
        if is_joined:
            with epweave.join(model):
                for _ in range(1 + 2 * rank):
                    assert_close(model(x), reference(x), "the output")
        elif rank == 0:
            assert_close(model(x), reference(x), "the output")
    dist.barrier()


@each_kind
@pytest.mark.parametrize("is_joined", [True, False])
def test_without_gradients_the_peers_may_only_serve_or_be_away(two_ranks, kind, is_joined):
    two_ranks.run(_uneven, kind, is_joined)


class Chained(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(256, 256) for _ in range(4))

    def forward(self, x):
        for expert in self.experts:
            x = x + expert(x)
        return x


def _ways_by_size():
    reference, model, ways = Chained(), epweave.parallelize(Chained()), []
    for training, lengths in ((False, (1, 2)), (False, (1, 9)), (True, (1, 2))):
        x = tokens(0, lengths[dist.get_rank()], 256)
        with torch.no_grad():
            assert_close(model.train(training)(x), reference(x), "the output")
        ways += ways_of(model)
    return ways


def test_a_loop_that_cannot_be_batched_is_stepwise_only_while_all_ranks_decode(two_ranks):
    assert two_ranks.run(_ways_by_size) == [["stepwise", "gather", "gather"]] * 2


def _copied(kind):
    reference, x = Model(kind), tokens(dist.get_rank(), 12, H)
    model = epweave.parallelize(copy.deepcopy(reference))
    model(x)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert_close(twin(x), reference(x), "the copy's output")


@each_kind
def test_a_copy_gathers_its_own_weights(two_ranks, kind):
    two_ranks.run(_copied, kind)


class Clamping(Normalising):
    def forward(self, x, index, gates):
        self.w.data.clamp_(-0.1, 0.1)
        return super().forward(x, index, gates)


def _written():
    model = Stacked()
    model.experts = Clamping(None)
    epweave.parallelize(model)(tokens(0, 3, H))
    return model.experts.w.to_local().abs().max().item()


def test_what_the_block_writes_to_its_weights_stays(two_ranks):
    assert two_ranks.run(_written) == pytest.approx([0.1, 0.1])


def _said():
    model, logger = epweave.parallelize(Model(Listed)), logging.getLogger("epweave")
    with mock.patch.object(logger, "log") as log:
        for _ in range(2):
            model(tokens(0, 3, H))
    lines = [call.args[1] % call.args[2:] for call in log.call_args_list]
    return lines, str(epweave.describe(model)).splitlines()


def test_each_block_is_logged_once_and_described(two_ranks):
    lines, table = two_ranks.run(_said)[0]
    assert [line.partition(" gathers")[0] for line in lines] == [
        f"Listed (layers.{n})" for n in range(3)
    ]
    assert "the experts change `calls`. Have the experts return" in lines[0]
    assert table[0].split() == ["Block", "Way", "Rank", "0", "Rank", "1", "Reason"]
    assert table[1].split()[:6] == ["layers.0", "gather", "864", "B", "576", "B"]
    assert table[-1].split() == ["In", "all", "2.5", "KiB", "1.7", "KiB"]


def _forbidden():
    model = Model(Listed)
    with pytest.raises(epweave.ExpertParallelError, match=r"change `calls`.*gather=False"):
        epweave.parallelize(model, gather=False)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    model = epweave.parallelize(Model(Stacked), gather=False)
    with pytest.raises(epweave.ExpertParallelError, match=r"cannot be split.*gather=False"):
        model(tokens(0, 3, H))


def test_gathering_can_be_forbidden(two_ranks):
    two_ranks.run(_forbidden)


def _compiled(kind):
    def parallelize(model):
        epweave.parallelize(model).compile(backend="aot_eager")

    _matches(kind, parallelize=parallelize)


@each_kind
def test_under_torch_compile(two_ranks, kind):
    two_ranks.run(_compiled, kind)
