"""A model folder, and a way to plan it."""

import json
import shutil

import pytest


@pytest.fixture
def model_folder(repository, tmp_path):
    """Makes `model/` from the fixture decoder, with these values in its config."""

    def make(**config):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        shutil.copy(repository / "fixtures/plan/decoder.py", folder)
        sizes = {"dim": 64, "n_experts": 8, "top_k": 2}
        (folder / "config.json").write_text(json.dumps(sizes | config))
        return folder

    return make


@pytest.fixture
def plan(run_epweave):
    def run(*arguments):
        done = run_epweave("plan", "--json", *map(str, arguments))
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    return run


@pytest.fixture
def refusal(run_epweave):
    """What a command that must fail says."""

    def run(*arguments):
        done = run_epweave(*map(str, arguments))
        assert done.returncode == 2, done.stdout.decode() + done.stderr.decode()
        return done.stderr.decode()

    return run
