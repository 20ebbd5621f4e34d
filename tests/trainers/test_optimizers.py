"""Each optimizer steps, saves and resumes as it does on a model that is not parallel."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hub_models import arguments
from runs import launched, small_model

import epweave
from epweave._sharding import execution

# Those of TrainingArguments that need no library but bitsandbytes, less other names for them.
OFFERED = """
    adamw_torch adamw_torch_fused adafactor sgd adagrad rmsprop adamw_8bit ademamix ademamix_8bit
    lion_8bit lion_32bit paged_adamw_32bit paged_adamw_8bit paged_ademamix_8bit paged_lion_8bit
    rmsprop_bnb rmsprop_bnb_8bit
""".split()  # noqa: SIM905


def _made(name, model):
    import accelerate
    import lightning
    import transformers

    parameters = list(model.parameters())
    if name == "Muon":
        return torch.optim.Muon([p for p in parameters if p.dim() == 2], 0.01)
    if name == "torch's Adafactor":
        return torch.optim.Adafactor(parameters, 0.01)
    if name == "in accelerate's wrapper":
        return accelerate.Accelerator(cpu=True).prepare(torch.optim.Adam(parameters, 0.01))
    if name == "in Fabric's wrapper":
        fabric = lightning.Fabric(accelerator="cpu")
        return fabric.setup_optimizers(torch.optim.Adam(parameters, 0.01))
    given = arguments("unused", optim=name, learning_rate=0.01)
    cls, options = transformers.Trainer.get_optimizer_cls_and_kwargs(given)
    optimizer = cls(parameters, **options)
    if hasattr(optimizer, "args"):
        optimizer.args.min_8bit_size = 256
    return optimizer


def _train(model, optimizer, steps):
    """The gradients are made up, since rounding in a real one could move an 8-bit value."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            if step > 1 or "experts.1." not in name:  # One is idle until after the save.
                parameter.grad = torch.zeros_like(parameter).copy_(values)
        optimizer.step()
        model.zero_grad()


def _start(kind, experts=4):
    model = small_model(kind, experts)
    del model.layers[1]
    return model


@launched()
def _resumed(name, kind, folder):
    reference = _start(kind)
    _train(reference, _made(name, reference), range(4))

    first = epweave.parallelize(_start(kind))
    _train(first, optimizer := _made(name, first), range(2))
    dcp.save({"run": epweave.TrainingState(first, optimizer)}, checkpoint_id=folder)
    torch.save(optimizer.state_dict(), file := io.BytesIO())

    second, third = epweave.parallelize(_start(kind)), copy.deepcopy(first)
    runs = [(model, _made(name, model)) for model in (second, third)]
    dcp.load({"run": epweave.TrainingState(*runs[0])}, checkpoint_id=folder)
    runs[1][1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for model, optimizer in runs:
        _train(model, optimizer, range(2, 4))
        for key, value in reference.state_dict().items():
            actual = model.get_parameter(key).detach()
            actual = actual.full_tensor() if "experts" in key else actual
            torch.testing.assert_close(actual, value, rtol=0, atol=1e-4 if name == "Muon" else 1e-6)
        dist.barrier()


@pytest.mark.parametrize("kind", ["stacked", "listed"])
@pytest.mark.parametrize(
    "name",
    [*OFFERED, "Muon", "torch's Adafactor", "in accelerate's wrapper", "in Fabric's wrapper"],
)
def test_it_steps_saves_and_resumes(two, tmp_path, name, kind):
    two.run(_resumed, name, kind, tmp_path)


@launched()
def _in_eight_bits(kind, experts):
    import bitsandbytes

    gathered, wholes = [], execution.wholes
    reference, model = _start(kind, experts), epweave.parallelize(_start(kind, experts))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution, "wholes", lambda these: gathered.extend(these) or wholes(these))
        for each in (reference, model):
            optimizer = bitsandbytes.optim.AdEMAMix8bit(each.parameters(), min_8bit_size=256)
            _train(each, optimizer, range(3))
    assert bool(gathered) == (experts == 5)  # Three experts end within a block.
    large = max(epweave.expert_parameters(model), key=torch.numel)
    moments = optimizer.state[large]["state1"]
    assert (moments.dtype, moments.to_local().numel()) == (
        torch.uint8,
        2 * large.to_local().numel(),
    )
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("case", [("stacked", 4), ("listed", 4), ("stacked", 5)], ids=str)
def test_eight_bit_state_is_sharded_and_gathered_only_across_blocks(two, case):
    two.run(_in_eight_bits, *case)
