"""The newest transformers, as installed: its new families, and an old one of each kind."""

import os

import pytest
from catalogue import FOLDERS, GATHERED, NEWEST
from copies import explained
from parity import assert_matches_one_process, assert_same_state, held
from routing import assert_replays
from test_checkpoints_of_models import _quiet, _round_trip
from test_features import _run

EVERY = FOLDERS["5.17"] + NEWEST if os.environ.get("EPWEAVE_EVERY_MODEL") else []
KINDS = ["qwen3_moe", "llama4", "jetmoe", "switch_transformers"]
LAYOUTS = ["mixtral", "gpt_oss", "inkling2", "beam"]


def test_the_catalogue_is_complete(installed, binary):
    blocks = explained(binary, installed("5.27")[0] / "models")
    found = {block["path"].parent.name for block in blocks if block["state"] == "new"}
    assert found == {*FOLDERS["5.17"], *NEWEST, *GATHERED}


def _check(folder):
    """Returns the names of the classes that ran in parallel."""
    import tiny

    _quiet()
    ran = set()
    for config in tiny.configs(folder):
        model, reference = assert_matches_one_process(
            tiny.build(tiny.modeling(folder), config), _run
        )
        assert_same_state(model, reference)
        assert_replays(model, _run)
        assert held(model) < held(reference)
        ran |= {type(block).__name__ for block in model.modules() if vars(block).get("ep_enable")}
    return ran


@pytest.mark.parametrize("folder", EVERY or NEWEST + KINDS + sorted(GATHERED))
def test_model(installed, unedited, binary, folder):
    blocks = explained(binary, installed("5.27")[0] / f"models/{folder}/modeling_{folder}.py")
    assert unedited("5.27").run(_check, folder)[0] == {
        block["class"] for block in blocks if "Vision" not in block["class"]
    }


@pytest.mark.parametrize("folder", EVERY or LAYOUTS)
def test_reads_and_writes_what_transformers_does(unedited, folder, tmp_path):
    unedited("5.27").run(_round_trip, folder, tmp_path)
