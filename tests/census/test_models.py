"""A tiny model from every folder: unchanged with the toggle off, and right on two ranks."""

import importlib.util
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from catalogue import MODELS
from parity import assert_matches_one_process, assert_same_state, floats, held, loss_of, ways_of
from routing import assert_replays

from epweave import ExpertParallelWarning, parallelize
from epweave._parallel_model import ParallelModel


def _original_module(package, rewritten):
    """The installed file, loaded beside its rewritten copy."""
    name = f"{rewritten.__name__}_original"
    path = package.parent.joinpath(*rewritten.__name__.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run(model, rank):
    import tiny

    return model(**tiny.inputs(model, rank))


def _outputs_and_gradients(model):
    torch.manual_seed(1)
    output = _run(model, 0)
    loss_of(output).backward()
    return floats(output) + [parameter.grad for parameter in model.parameters()]


def _never_gathering(model):
    return parallelize(model, gather=False)


def _check(package, folder):
    import tiny
    import transformers

    transformers.logging.set_verbosity_error()
    module = tiny.modeling(folder)
    original = _original_module(package, module)
    rewritten = {
        cls for cls in vars(module).values() if "_ep_regions" in getattr(cls, "__dict__", ())
    }
    assert rewritten, "nothing was rewritten"
    for config in tiny.configs(folder):
        # One rank checks training, with its jitter and dropout, and the other evaluation.
        off, before = (
            _outputs_and_gradients(tiny.build(source, config).train(dist.get_rank() == 0))
            for source in (module, original)
        )
        torch.testing.assert_close(off, before, rtol=0, atol=0)

        with warnings.catch_warnings():
            warnings.simplefilter("error", ExpertParallelWarning)
            model, reference = assert_matches_one_process(
                tiny.build(module, config), _run, parallelize=_never_gathering
            )
        assert_same_state(model, reference)
        assert ways_of(model) == {"dispatch"}
        assert_replays(model, _run)
        rewritten -= {type(block) for block in model.modules() if vars(block).get("ep_enable")}
        for expert_set in ParallelModel.of(model).sets:
            whole = reference.get_submodule(expert_set.name)
            assert held(expert_set.weights.module) < 0.6 * held(whole)
            assert any(p.grad is not None and p.grad.any() for p in whole.parameters())
    assert not rewritten, "these classes never ran in parallel"


@pytest.mark.parametrize(("number", "folder"), MODELS)
def test_model(release, number, folder):
    original, _, ranks = release(number)
    ranks.run(_check, original, folder)
