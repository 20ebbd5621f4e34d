"""Blocks of every shape, dispatched, stepwise or gathered, on two ranks against one process."""

import copy
import functools
import importlib.util
import shutil
import subprocess
import sys

import cases
import pytest
import torch
import torch.distributed as dist
from meshes import mesh_of
from parity import assert_close, assert_matches_one_process, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import epweave

# Why each gathers. Any other case must dispatch.
GATHERED = {
    **dict.fromkeys(
        """closure_late_binding explicit_forward helper_other_file_pure remaining_mask_cascade
        try_in_loop""".split(),  # noqa: SIM905
        cases.NOT_BATCHED,
    ),
    **dict.fromkeys(
        """closure_reads_global collective_in_stepwise embedding_rows given_experts_of_two_kinds
        groups_as_count merged_weights method_of_experts one_member_dict own_autograd
        stacked_in_closure stacked_side_path""".split(),  # noqa: SIM905
        "its source uses the experts in a way that cannot be split",
    ),
    "expert_grid": "its result has no row for each token",
    "experts_in_dim1": "it fails on a test input",
    "image_routing": "fit no known kind of call",
    "one_token_autocast": "arguments of different dtypes",
    "stacked_unflattened": "it fails on a test input",
}
NOT_RUN = {"not_moe": "", "own_sharding": "already shards them itself"}
LOUD = {
    "LoudAboutState": "the experts change `calls`",
    "LoudAboutChangedWeight": "the block changes `bias`",
    "LoudAboutCheckpoint": "checkpoints code that runs stepwise",
    "LoudOnEveryRank": "only on the first rank",
}


@cases.each("shapes")
def test_case(two_ranks, binary, case):
    case.check_way(two_ranks, binary, GATHERED, NOT_RUN)


@pytest.mark.parametrize("name", [n for n, why in GATHERED.items() if why == cases.NOT_BATCHED])
def test_a_loop_that_may_not_gather_runs_stepwise(two_ranks, binary, name):
    assert cases.Case("shapes", name).check(two_ranks, binary, gather=False).way == "stepwise"


@pytest.fixture(scope="module")
def running(repository, binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stepwise") / "rewritten" / "running"
    folder.mkdir(parents=True)
    shutil.copy(repository / "fixtures/stepwise/running.py", folder / "model.py")
    subprocess.run([binary, "rewrite", folder], check=True, capture_output=True)
    return folder


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant):
        super().__init__()
        self.before = nn.Linear(8, 8)
        self.block = block
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.hidden(self.before(x))
        return checkpoint(self.hidden, self.before(x), use_reentrant=self.reentrant)

    def hidden(self, x):
        result = self.block(x)
        return getattr(result, "hidden", result)


def _blocks(folder):
    torch.manual_seed(0)
    module = cases.load(folder)
    return {
        name: cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and "_ep_regions" in vars(cls)
    }


def _must(cls):
    return any(kind == "gather" for _, kind, _ in cls._ep_regions)


def _all_match(folder, executor, reentrant, lengths, ep_size=2, gather=False):
    blocks = {name: cls for name, cls in _blocks(folder).items() if name not in LOUD}
    for name, cls in blocks.items():
        try:
            assert_matches_one_process(
                Checkpointed(cls(), reentrant),
                lambda model, rank: model(tokens(rank, lengths[rank], 8)),
                parallelize=functools.partial(
                    epweave.parallelize,
                    ep_size=ep_size,
                    executor=executor,
                    gather=gather or _must(cls),
                ),
                tolerance=2e-2 if name == "ChangesModes" else 1e-4,  # That one uses bfloat16.
            )
        except Exception as error:
            raise AssertionError(name) from error
    return len(blocks)


@pytest.mark.parametrize(
    ("executor", "reentrant", "lengths"),
    [
        ("collective", None, (9, 14)),
        ("collective", False, (7, 0)),
        ("collective", True, (6, 11)),
        ("scheduled", False, (9, 14)),
    ],
)
def test_stepwise_matches_one_process(two_ranks, running, executor, reentrant, lengths):
    assert two_ranks.run(_all_match, running, executor, reentrant, lengths) == [12, 12]


def test_the_same_blocks_gathered(two_ranks, running):
    assert two_ranks.run(_all_match, running, "collective", False, (7, 0), gather=True) == [12, 12]


def test_stepwise_in_a_group_that_has_no_tokens(two_ranks, running):
    assert two_ranks.run(_all_match, running, "collective", None, (7, 0), 1) == [12, 12]


def _inference_matches(folder):
    for name, cls in _blocks(folder).items():
        if name not in LOUD:
            model, x = (
                Checkpointed(cls(), None).eval(),
                tokens(dist.get_rank(), 5 + dist.get_rank(), 8),
            )
            with torch.inference_mode():
                expected = copy.deepcopy(model)(x)
            epweave.parallelize(model, gather=_must(cls))
            with torch.inference_mode():
                assert_close(model(x), expected, name)


def test_stepwise_in_inference_mode(two_ranks, running):
    two_ranks.run(_inference_matches, running)


def _is_loud(folder, name):
    model = _blocks(folder)[name]()
    members = list(model.experts)
    with pytest.raises((epweave.ExpertParallelError, ValueError), match=LOUD[name]):
        epweave.parallelize(model, gather=False)(tokens(0, 9 + dist.get_rank(), 8))
    assert list(model.experts) == members


@pytest.mark.parametrize("name", LOUD)
def test_what_stepwise_cannot_do_raises_on_every_rank(two_ranks, running, name):
    two_ranks.run(_is_loud, running, name)


def _stored(path):
    stored = {"__name__": "stored"}
    exec(compile(path.read_text(), path, "exec"), stored)
    torch.manual_seed(0)
    return stored["Block"]()


def _stored_source_runs(paths):
    for path in paths:
        for gather in (True, False):
            assert_matches_one_process(
                _stored(path),
                lambda m, r: m(tokens(r, 9 + r, 8)),
                parallelize=functools.partial(epweave.parallelize, gather=gather),
                steps=1,
            )


def test_source_that_was_stored_in_format_2_runs(two_ranks, repository):
    two_ranks.run(_stored_source_runs, sorted(repository.glob("fixtures/formats/source-v2/*.py")))


def _stored_source_gathers(paths):
    for path in paths:
        # As a module, so that `parallelize` finds its file and judges the wrapper.
        spec = importlib.util.spec_from_file_location(f"stored_{path.stem}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        torch.manual_seed(0)
        model, _ = assert_matches_one_process(module.Block(), lambda m, r: m(tokens(r, 9 + r, 8)))
        assert epweave.describe(model)[""].reason.startswith("its source uses"), path


@pytest.mark.parametrize("folder", ["source-v3", "source-v2/outdated"])
def test_stored_source_that_gathers(two_ranks, repository, tmp_path, folder):
    shutil.copytree(repository / "fixtures/formats" / folder, tmp_path, dirs_exist_ok=True)
    two_ranks.run(_stored_source_gathers, sorted(tmp_path.glob("*.py")))


def _stored_source_on_meshes(paths):
    def with_shared_batches(model):
        return epweave.parallelize(model, 2, mesh=mesh_of(dp=2, tp=2))

    for path in paths:
        try:
            model, reference = assert_matches_one_process(
                _stored(path),
                lambda m, r: m(tokens(r // 2, 9 + r // 2, 8)),
                parallelize=with_shared_batches,
                steps=1,
            )
            x = tokens(dist.get_rank() // 2, 5, 8)
            assert_close(copy.deepcopy(model)(x), reference(x), "a copy's output")
        except Exception as error:
            raise AssertionError(path.name) from error


def test_format_2_with_replicas_shared_batches_and_copies(four_ranks, repository):
    paths = sorted(repository.glob("fixtures/formats/source-v2/*.py"))
    four_ranks.run(_stored_source_on_meshes, paths)
