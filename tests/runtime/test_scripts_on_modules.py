"""Scripts that change a model after the line get what they would without it, or a refusal."""

import copy

import pytest
import torch
from meshes import plan_for
from parity import assert_close
from scripts import batch, compare, sgd, train, weights
from test_training import each_kind
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from training_loops import own_loss, pair, refused

import epweave

SCRIPTS = []


def script(change):
    SCRIPTS.append(change)
    return change


def matrices(model):
    return [
        (module, name)
        for module in model.layers[0].moe.experts.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() > 1
    ]


class Offset(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.offset = nn.Parameter(torch.arange(shape.numel()).view(shape).cos() / 9)

    def forward(self, weight):
        return weight + self.offset


@script
def parametrized(model):
    for module, name in matrices(model):
        parametrize.register_parametrization(module, name, Offset(getattr(module, name).shape))


@script
def parametrized_and_merged(model):
    places = matrices(model)
    parametrized(model)
    for module, name in places:
        parametrize.remove_parametrizations(module, name)


@script
def weight_norm(model):
    for module, name in matrices(model):
        parametrizations.weight_norm(module, name)


@script
def pruned(model):
    for module, name in matrices(model):
        prune.l1_unstructured(module, name, 0.3)


@script
def experts_swapped_and_copied(model):
    experts = model.layers[0].moe.experts
    if isinstance(experts, nn.ModuleList):
        experts[0], experts[3] = experts[3], experts[0]
        experts[2] = copy.deepcopy(experts[1])
    else:
        experts.up = nn.Parameter(experts.up.data[[3, 1, 1, 0]])


@script
def an_expert_appended(model):
    block = model.layers[0].moe
    if isinstance(block.experts, nn.ModuleList):
        block.experts.append(copy.deepcopy(block.experts[0]))
        for name, values in list(block.router.named_parameters()):
            setattr(block.router, name, nn.Parameter(torch.cat([values, 1.1 * values[:1]])))


@script
def a_layer_repeated(model):
    model.layers.append(copy.deepcopy(model.layers[0]))


def _changed(change, run):
    model = run.model()
    with torch.no_grad():
        model(batch(0))
        change(model)
        before = model(batch(0))
    return before, weights(train(run.wrap(model), sgd(model)))


def _compare(folder, change, temporary):
    compare(folder, lambda run: _changed(change, run), ["even"], temporary)


@pytest.mark.parametrize("change", SCRIPTS)
def test_with_and_without_the_line(two_ranks, rewritten_fixtures, tmp_path, change):
    two_ranks.run(_compare, rewritten_fixtures, change, tmp_path)


def _from_another_placement(folder, kind):
    model, reference = pair(folder, kind)
    plan = plan_for(reference, [[1, 3, 5], [0, 2, 4]], dp_size=2)
    other = epweave.parallelize(copy.deepcopy(reference), plan=plan)
    with torch.no_grad():
        expected = reference(batch(0))[0]
        borrowed = torch.func.functional_call(model, other.state_dict(), batch(0))[0]
    assert_close(borrowed, expected, "for one call")
    model.load_state_dict(other.state_dict(), assign=True)
    assert_close(model(batch(0))[0], expected, "assigned")


@each_kind
def test_weights_that_other_ranks_hold(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_from_another_placement, rewritten_fixtures, kind)


def _computed(folder, kind):
    model, _ = pair(folder, kind)
    computed = {name: weight.sin() for name, weight in model.named_parameters()}
    with refused(match="compute them in a parametrization"):
        torch.func.functional_call(model, computed, batch(0))


@each_kind
def test_computed_weights_that_need_gradients_are_refused(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_computed, rewritten_fixtures, kind)


def _one_fewer(folder, kind):
    model, _ = pair(folder, kind)
    experts = model.layers[0].moe.experts
    if kind == "listed":
        del experts[1]
    else:
        experts.up = nn.Parameter(experts.up.data[1:])
    with refused(match="Change their number before calling parallelize"):
        own_loss(model)


@each_kind
def test_taking_an_expert_away_is_refused(two_ranks, rewritten_fixtures, kind):
    two_ranks.run(_one_fewer, rewritten_fixtures, kind)


def _traced(folder):
    model, _ = pair(folder, "listed")
    with torch.no_grad(), refused(match="Trace a model that is not parallel"):
        torch.jit.trace(model, batch(0))


def test_tracing_is_refused(two_ranks, rewritten_fixtures):
    two_ranks.run(_traced, rewritten_fixtures)
