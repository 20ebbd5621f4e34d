"""docs/guides/large-run.md, with a tiny model on four ranks."""

import contextlib
import json
import re
import shlex
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from ranks import Ranks
from test_plan_memory import QWEN3_235B

_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 64, "moe_intermediate_size": 16}
_TINY |= {"num_attention_heads": 4, "head_dim": 8, "num_experts": 8, "num_experts_per_tok": 2}


def _batch(step, rank):
    return torch.randint(4, (1, 16), generator=torch.Generator().manual_seed(4 * step + rank))


def _save_model(folder):
    import transformers

    if dist.get_rank() == 0:
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _train(folder, script, steps):
    """Returns the steps that it took."""
    data = types.SimpleNamespace(batch=mock.Mock(side_effect=_batch))
    sys.modules["data"], sys.argv = data, ["train.py", str(steps), "2"]
    has_a_group = dict.fromkeys(["init_process_group", "destroy_process_group"], mock.DEFAULT)
    with contextlib.chdir(folder), mock.patch.multiple(dist, **has_a_group):
        exec(script, {})
    return [call.args[0] for call in data.batch.call_args_list]


def _losses(folder):
    import transformers

    ids, load = _batch(1, 0), transformers.AutoModelForCausalLM.from_pretrained
    models = (load(folder / name, dtype=torch.float32) for name in ("model", "out/model"))
    return [model(ids, labels=ids).loss.item() for model in models]


def test_the_guide(repository, run_epweave, tmp_path):
    guide = (repository / "docs/guides/large-run.md").read_text()
    command, script, _ = re.findall(r"```\w+\n(.*?)```", guide, re.DOTALL)
    planning = shlex.split(command.replace("\\\n", ""))[1:]
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(QWEN3_235B))
    done = run_epweave(*planning)
    assert (done.returncode, done.stderr) == (0, b"")

    (tmp_path / "model/config.json").write_text(json.dumps(QWEN3_235B | _TINY))
    with Ranks(4, preload=["pytest", "transformers.modeling_utils"]) as ranks:
        ranks.run(_save_model, tmp_path / "model")
        for ep, steps in [("2", [1, 2]), ("4", [3, 4])]:
            assert run_epweave(*planning, "--world-size", "4", "--ep", ep).returncode == 0
            assert ranks.run(_train, tmp_path, script, steps[-1]) == [steps] * 4
        before, after = ranks.run(_losses, tmp_path)[0]
    assert after < before
