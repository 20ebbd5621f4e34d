"""What the program and the runtime must each know, since neither can call the other there."""

import pytest
import tomllib

from epweave._inspection.shrink import smaller_configs
from epweave._ranks.placement import Placement


def test_verify_shrinks_every_count_that_the_planner_knows(repository):
    keys = tomllib.loads((repository / "rules/plan/keys.toml").read_text())
    expected = dict.fromkeys(keys["experts"], 8) | dict.fromkeys(keys["top_k"], 2)
    expected |= dict.fromkeys(keys["not_in_pretrained_configs"], 64)
    assert next(smaller_configs(dict.fromkeys(expected, 64))) == expected


@pytest.mark.parametrize(("experts", "ranks"), [(8, 4), (10, 4), (3, 5)])
def test_even_placement_is_the_same_in_both(model_folder, plan, experts, ranks):
    planned = plan(model_folder(n_experts=experts), "--ep", ranks)["boundaries"][0]
    assert planned["experts_by_rank"] == list(map(list, Placement.even([experts], ranks).held))
