"""`parallelize(plan=...)`: the placement is honoured, and every difference is named."""

import copy
import functools
import json

import pytest
import torch.distributed as dist
from meshes import assert_trains_like_one_process, mesh_of, plan_for, simple
from test_training import each_kind

import epweave
from epweave._parallel_model import ParallelModel

HELD = [[1, 2, 4, 5], [0, 3]]


def _honoured(folder, kind, path, tp):
    model = simple(folder, kind)
    if dist.get_rank() == 0:
        path.write_text(json.dumps(plan_for(model, HELD, dp_size=4 // tp, tp_size=tp)))
    dist.barrier()
    distribute = functools.partial(epweave.parallelize, plan=path)
    assert_trains_like_one_process(model, distribute, 4 // tp, dist.get_rank() // tp)
    layout, sets = ParallelModel.of(model)
    assert [list(s.weights.local) for s in sets] == [HELD[dist.get_rank() % 2]] * 2
    return layout.mesh.mesh_dim_names


@each_kind
@pytest.mark.parametrize(("tp", "axes"), [(1, ("ep",)), (2, ("pp", "dp", "cp", "tp"))])
def test_a_plan_file_places_the_experts(four_ranks, rewritten_fixtures, tmp_path, kind, tp, axes):
    path = tmp_path / "plan.json"
    assert four_ranks.run(_honoured, rewritten_fixtures, kind, path, tp) == [axes] * 4


def _differences(folder):
    model = simple(folder, "stacked")
    good = plan_for(model, HELD, dp_size=2)

    def changed(*path, to):
        plan = table = copy.deepcopy(good)
        for key in path[:-1]:
            table = table[key]
        table[path[-1]] = to
        return {"plan": plan}

    def boundary(key, to):
        return changed("boundaries", 1, key, to=to)

    for arguments, message in (
        (changed("parallel_dims", "dp_size", to=4), "for 4 ranks and the world has 2"),
        ({"plan": good, "ep_size": 1}, "its ep_size is 2 and 1 was given"),
        ({"plan": good, "mesh": mesh_of(tp=2)}, "its tp_size is 1 and the mesh's is 2"),
        ({"plan": good, "sequence_parallel": True}, "its sequence_parallel is False"),
        (boundary("fqn", "layers.7.moe"), r"no `layers.7.moe`.*no boundary for .*layers.1.moe"),
        (boundary("class", "Other"), "`layers.1.moe` is a StackedMoE, not a Other"),
        (boundary("form", "loop"), "has the form routed, not loop"),
        (boundary("experts", ["router"]), "no boundary for the experts `layers.1.moe.experts`"),
        (boundary("experts_by_rank", [[0, 1], [2, 3]]), "has 6 experts and the plan places 4"),
        (boundary("experts_by_rank", [[0, 1], [1, 2]]), "do not put each expert on one of 2"),
        (boundary("experts_by_rank", [0, 1]), "not lists of numbers"),
        (changed("parameters", "expert", to=5), "experts have 9504 parameters, not 5"),
        (changed("parallel_dims", "ep_size", to="2"), "`ep_size` is missing or has the wrong"),
        (changed("kind", to="epweave-loads"), "its `kind` is 'epweave-loads'"),
        (changed("format", to=2), r"newer epweave \(format 2"),
        ({"plan": folder / "absent.json"}, r"absent\.json: it cannot be read"),
        ({"plan": folder / "models.py"}, r"models\.py: it cannot be read"),
    ):
        with pytest.raises(epweave.ExpertParallelError, match=message):
            epweave.parallelize(model, **arguments)
    # No refusal changed the model, and an estimate is not held against it.
    epweave.parallelize(model, **changed("parameters", to={"expert": 5, "exact": False}))


def test_each_difference_is_named(two_ranks, rewritten_fixtures):
    two_ranks.run(_differences, rewritten_fixtures)
