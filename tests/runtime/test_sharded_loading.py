"""Loading and saving where `fully_shard` divides every weight."""

import pytest
import torch
from meshes import assert_state, simple
from test_balancing import Pair, sgd
from test_checkpoints import assert_stored, quietly, write
from test_training import each_kind
from torch.distributed.fsdp import CPUOffloadPolicy

import epweave
from epweave._checkpoints.loading import load_into
from epweave._checkpoints.tensor_files import TensorFiles


def _round_trip(source, kind, experts, options, folder):
    def build():
        model = simple(source, kind, experts=experts)
        model.head.weight = model.embed.weight
        return model

    state = {key: value for key, value in build().state_dict().items() if key != "head.weight"}
    sizes, read = [], TensorFiles.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFiles, "read", lambda *a: sizes.append(read(*a).nbytes) or read(*a))
        model = quietly(build, write(state, folder), 2, fully_shard=options)
    assert all(hasattr(parameter, "to_local") for parameter in model.parameters())
    if experts == 4:  # Otherwise stacked experts are divided by columns, and rows are read whole.
        assert sum(sizes) == sum(p.to_local().nbytes for p in model.parameters())
        assert sum(sizes) == sum(value.nbytes for value in state.values()) / 4
    assert_state(model, build())

    pair = Pair(build(), lambda _: model)
    pair.optimizers = pair.optimizers[0], sgd(model)
    epweave.save_pretrained(model, folder / "start", max_shard_bytes=5_000)
    assert_stored(folder / "start", build().state_dict())
    pair.train()
    assert_state(model, pair.reference, 1e-4)
    with torch.no_grad():  # FSDP2 leaves some weights gathered after this.
        model(torch.ones(1, 3, dtype=torch.long))
    load_into(model, folder / "start")
    pair.reference.load_state_dict(build().state_dict())
    pair.backward()
    assert_state(model, build())


@each_kind
@pytest.mark.parametrize(
    ("experts", "options"), [(4, True), (6, {"offload_policy": CPUOffloadPolicy(pin_memory=False)})]
)
def test_a_rank_reads_only_its_part(
    four_ranks, rewritten_fixtures, kind, experts, options, tmp_path
):
    four_ranks.run(_round_trip, rewritten_fixtures, kind, experts, options, tmp_path)
