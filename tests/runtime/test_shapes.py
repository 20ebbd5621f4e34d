"""Blocks of every shape, batched or stepwise, on two ranks against one process."""

import copy
import functools
import json
import shutil
import subprocess

import cases
import pytest
import torch
import torch.distributed as dist
from meshes import mesh_of
from parity import assert_close, assert_matches_one_process, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import epweave

STEPWISE = {"closure_late_binding", "explicit_forward", "helper_other_file_pure", "merged_weights"}
STEPWISE |= {"given_experts_of_two_kinds", "remaining_mask_cascade", "try_in_loop"}
LOUD = {
    "LoudAboutState": "reads the expert's `calls`",
    "LoudAboutSetting": "sets `number` on an expert",
    "LoudAboutChangedWeight": "changes `0.up.bias` in place",
    "LoudAboutCheckpoint": "checkpoints code that runs stepwise",
    "LoudOnEveryRank": "only on the first rank",
}


@cases.each("shapes")
def test_case(two_ranks, binary, case):
    case.check(two_ranks, binary)


def test_only_the_cases_that_need_it_run_stepwise(binary):
    command = [binary, "explain", "--output-format", "json", cases.CASES / "shapes"]
    files = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["files"]
    stepwise = {
        file["path"].rpartition("/")[2].removesuffix(".py")
        for file in files
        for block in file["blocks"]
        if any(region["runs"] == "stepwise" for region in block["regions"])
    }
    assert stepwise == STEPWISE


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
            return self.block(self.before(x))
        return checkpoint(self.block, self.before(x), use_reentrant=self.reentrant)


def _blocks(folder):
    torch.manual_seed(0)
    module = cases.load(folder)
    return {
        name: cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and "_ep_regions" in vars(cls)
    }


def _all_match(folder, executor, reentrant, lengths, ep_size=2):
    blocks = {name: cls for name, cls in _blocks(folder).items() if name not in LOUD}
    for name, cls in blocks.items():
        try:
            assert_matches_one_process(
                Checkpointed(cls(), reentrant),
                lambda model, rank: model(tokens(rank, lengths[rank], 8)),
                parallelize=functools.partial(
                    epweave.parallelize, ep_size=ep_size, executor=executor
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
    assert two_ranks.run(_all_match, running, executor, reentrant, lengths) == [10, 10]


def test_stepwise_in_a_group_that_has_no_tokens(two_ranks, running):
    assert two_ranks.run(_all_match, running, "collective", None, (7, 0), 1) == [10, 10]


def _inference_matches(folder):
    for name, cls in _blocks(folder).items():
        if name not in LOUD:
            model, x = cls().eval(), tokens(dist.get_rank(), 5 + dist.get_rank(), 8)
            with torch.inference_mode():
                expected = copy.deepcopy(model)(x)
            epweave.parallelize(model)
            with torch.inference_mode():
                assert_close(model(x), expected, name)


def test_stepwise_in_inference_mode(two_ranks, running):
    two_ranks.run(_inference_matches, running)


def _is_loud(folder, name):
    model = epweave.parallelize(_blocks(folder)[name]())
    members = list(model.experts)
    with pytest.raises((epweave.ExpertParallelError, ValueError), match=LOUD[name]):
        model(tokens(0, 9 + dist.get_rank(), 8))
    assert list(model.experts) == members


@pytest.mark.parametrize("name", LOUD)
def test_what_stepwise_cannot_do_raises_on_every_rank(two_ranks, running, name):
    two_ranks.run(_is_loud, running, name)


def _stored(path):
    stored = {"__name__": "stored"}
    exec(compile(path.read_text(), "<stored>", "exec"), stored)
    torch.manual_seed(0)
    return stored["Block"]()


def _stored_source_runs(paths):
    for path in paths:
        assert_matches_one_process(_stored(path), lambda m, r: m(tokens(r, 9 + r, 8)), steps=1)


def test_source_that_was_stored_in_format_2_runs(two_ranks, repository):
    two_ranks.run(_stored_source_runs, sorted(repository.glob("fixtures/formats/source-v2/*.py")))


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
