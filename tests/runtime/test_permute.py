"""Permuting and unpermuting tokens, in one process and with no ranks."""

import dataclasses
import random

import pytest
import torch

from epweave._dispatch import packing
from epweave._ranks.placement import Placement
from epweave._routing import candidates, through_slices
from epweave._routing.rows import Reordering, RowMap
from epweave._routing.signature import Output

EXPERTS, WIDTH = 7, 4
FACTORS = torch.arange(1, EXPERTS + 1, dtype=torch.float64)


def routed(factors):
    return lambda call: call[0] * (factors[call[1]] * call[2]).sum(1, keepdim=True)


def sorted_rows(factors):
    return lambda call: call[0] * factors.repeat_interleave(call[1])[:, None]


def expert_major(factors):
    return lambda call: call[0] * factors[:, None, None]


def broadcast(factors):
    return lambda call: call[0] * (call[1] @ factors)[:, None]


def call_of(module, tokens):
    x = torch.randn(tokens, WIDTH).double()
    if module is routed:
        index = torch.rand(tokens, EXPERTS).argsort(1)[:, :3]
        return {0: x, 1: index, 2: torch.rand(tokens, 3).double()}
    if module is sorted_rows:
        return {0: x, 1: torch.randint(EXPERTS, (tokens,)).bincount(minlength=EXPERTS)}
    if module is expert_major:
        return {0: torch.randn(EXPERTS, tokens, WIDTH).double()}
    return {0: x, 1: torch.rand(tokens, EXPERTS).double()}


def signature_of(module):
    kind, name, lead = {
        routed: ("routed", "Routed", 1),
        sorted_rows: ("sorted", "Sorted", 1),
        expert_major: ("dense", "ExpertMajor", 2),
        broadcast: ("dense", "Broadcast", 1),
    }[module]
    found = candidates(kind, call_of(module, 9), EXPERTS)
    signature = next(each for each in found if type(each).__name__ == name and each.x == 0)
    return dataclasses.replace(signature, output=Output(torch.float64, lead, (WIDTH,)))


@pytest.mark.parametrize("per_expert", [False, True])
@pytest.mark.parametrize("module", [routed, sorted_rows, expert_major, broadcast])
def test_any_placement_gives_the_whole_modules_results_and_gradients(module, per_expert):
    for seed in range(20):
        torch.manual_seed(seed)
        chance = random.Random(seed)
        ranks = chance.randint(1, 5)
        placement = Placement(tuple(chance.randrange(ranks) for _ in range(EXPERTS)), ranks)
        calls = [call_of(module, tokens) for tokens in (chance.randint(1, 12), 0, 5)]
        factors = FACTORS.clone().requires_grad_()
        inputs = [factors]
        inputs += [t.requires_grad_() for c in calls for t in c.values() if t.is_floating_point()]
        slices = [module(factors[list(held)]) for held in placement.held]
        actual = through_slices(signature_of(module), calls, placement, slices, per_expert)
        expected = [module(factors)(call) for call in calls]
        torch.testing.assert_close(actual, expected)
        losses = (sum(part.sin().sum() for part in each) for each in (actual, expected))
        torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


def test_a_token_goes_once_to_each_rank_that_it_needs():
    index = torch.tensor([[0, 1, 2], [6, 0, 5], [4, 5, 6]])
    call = {0: torch.arange(3.0)[:, None].expand(3, WIDTH), 1: index, 2: torch.ones(3, 3)}
    permutation = signature_of(routed).permute(call, Placement.even([EXPERTS], 2), False)
    assert permutation.counts == [[2, 2, 1, 1, 0], [2, 1, 2, 2]]
    assert permutation.columns[1][:, 0].tolist() == [0, 1, 1, 2]


def test_rows_are_summed_in_single_precision():
    rows = torch.tensor([[256.0], [1.0], [1.0]], dtype=torch.bfloat16)
    row_map = RowMap(torch.zeros(3, dtype=torch.long), torch.arange(3), torch.tensor([0]))
    assert row_map.reduce(rows).item() == 258
    token = rows[:1].clone().requires_grad_()
    row_map.expand(token).backward(rows)
    assert token.grad.item() == 258


def test_runs_are_reordered_and_put_back():
    moved = Reordering.of([2, 0, 1, 3], [3, 1, 0, 2], torch.device("cpu"))
    assert moved.apply(torch.arange(6)).tolist() == [3, 4, 5, 0, 1, 2]
    assert moved.undo(moved.apply(torch.arange(6))).tolist() == list(range(6))


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize(("top_k", "width"), [(2, 4096), (4, 2880), (10, 2048), (1, 3), (0, 7)])
def test_packed_rows_are_multiples_of_16_bytes(rows, top_k, width):
    columns = [torch.randn(rows, width).bfloat16()]
    if top_k:
        columns += [torch.randint(9, (rows, top_k)), torch.rand(rows, top_k).bfloat16()]
    packed = packing.pack_rows(columns)
    assert packed.shape[1] % 16 == 0
    unpacked = packing.unpack_rows(packed, [*map(packing.row_spec, columns)])
    assert all(torch.equal(a, b) for a, b in zip(unpacked, columns, strict=True))
