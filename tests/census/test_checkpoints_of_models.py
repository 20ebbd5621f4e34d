"""transformers' own checkpoints, read and written by a parallel model; PEFT; and the example."""

import contextlib
import copy
import io
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from catalogue import MODELS
from meshes import assert_gradients, assert_state, mesh_of
from parity import assert_close, floats, held
from test_checkpoints import assert_stored, quietly, refused, stored, write
from test_features import _model, _run, each_release
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import epweave
from epweave._checkpoints.tensor_files import TensorFiles

# One of each layout on disk. EPWEAVE_EVERY_MODEL=1 checks the whole catalogue instead.
LAYOUTS = [
    ("5.17", "mixtral"),  # A key for each expert, renamed and joined.
    ("5.17", "gpt_oss"),  # Fused, with biases.
    ("5.17", "granitemoe"),  # Fused, under other names.
    ("5.17", "ernie4_5_vl_moe"),  # Two sets of experts in one list.
    ("5.17", "switch_transformers"),  # Separate modules, and tied embeddings.
    ("4.57", "qwen3_moe"),
    ("4.57", "granitemoe"),
]


def _quiet():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _stock_save(model, folder, **options):
    _quiet()
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


def _round_trip(name, folder):
    reference = _model(name)
    stock = _stock_save(reference, folder / "stock", max_shard_size="100KB")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(lacks|does not use)")
        model = quietly(type(reference), stock, attn_implementation="eager")
    assert_state(model, reference)
    with torch.no_grad():
        outputs = [floats(_run(each, dist.get_rank())) for each in (model, reference)]
    for actual, expected in zip(*outputs, strict=True):
        assert_close(actual, expected, "output")

    epweave.save_pretrained(model, folder / "ours")
    assert_stored(folder / "ours", stored(stock))
    configs = [json.loads((path / "config.json").read_text()) for path in (stock, folder / "ours")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    again = type(reference).from_pretrained(folder / "ours")
    torch.testing.assert_close(again.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("number", "name"), MODELS if os.environ.get("EPWEAVE_EVERY_MODEL") else LAYOUTS
)
def test_reads_and_writes_what_transformers_does(release, number, name, tmp_path):
    release(number).ranks.run(_round_trip, name, tmp_path)


def _with_a_transposing_converter():
    import tiny
    import transformers

    text = next(tiny.configs("qwen3_vl_moe", moe_intermediate_size=24)).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": [], "patch_size": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def _own_experts_only(folder):
    for reference, transposed in ((_model(), False), (_with_a_transposing_converter(), True)):
        name = type(reference).__name__
        as_stock_saves_it = stored(_stock_save(reference, folder / name))
        if transposed:
            state = reference.state_dict()
            flipped = {k: v.mT.contiguous() for k, v in state.items() if v.dim() == 3}
            as_stock_saves_it = copy.deepcopy(as_stock_saves_it)  # No longer views of the file.
            dist.barrier()
            write(state | flipped, folder / name)
        sizes, read = [], TensorFiles.read

        def counted(*args, sizes=sizes, read=read):
            sizes.append(read(*args).nbytes)
            return read(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TensorFiles, "read", counted)
            model = quietly(type(reference), folder / name)
        assert sum(sizes) == 4 * held(model)
        assert_state(model, reference)
        epweave.save_pretrained(model, folder / name)
        assert_stored(folder / name, as_stock_saves_it)


def test_converters_are_given_only_the_ranks_own_experts(release, tmp_path):
    release("5.17").ranks.run(_own_experts_only, tmp_path)


def _options(folder):
    import transformers

    reference = _model().bfloat16()
    reference.generation_config.max_length = 11
    _stock_save(reference, folder)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        model = epweave.from_pretrained(transformers.AutoModelForCausalLM, str(folder))
    assert ("100%" in shown.getvalue()) == (dist.get_rank() == 0)
    assert (model.dtype, model.training) == (torch.bfloat16, False)
    assert model.generation_config.max_length == 11
    assert_stored(_stock_save(model, folder / "again"), stored(folder))

    torch.manual_seed(dist.get_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cls = transformers.AutoModelForSequenceClassification
        model = quietly(cls, folder, dtype="float32", num_labels=3)
    assert any("lacks `score.weight`" in str(w.message) for w in caught) == (dist.get_rank() == 0)
    with refused(match="`devise` is neither one of its options"):
        quietly(type(reference), folder, devise="cpu")
    with refused(match="cannot load a parallel model with `use_kernels`"):
        quietly(type(reference), folder, use_kernels=True)
    with refused(match="`device_map` spreads the model over several places"):
        quietly(type(reference), folder, device_map={"model": "cpu", "lm_head": "disk"})
    habitual = {"use_kernels": False, "use_safetensors": True, "low_cpu_mem_usage": True}
    for device_map in (None, "auto", {"": "cpu"}):
        loaded = quietly(type(reference), folder, device_map=device_map, **habitual)
        assert loaded.device.type == "cpu"
    config = copy.deepcopy(reference.config)
    config.quantization_config = {"quant_method": "gptq"}
    with refused(match="the checkpoint is quantised"):
        quietly(type(reference), folder, config=config)
    return model.score.weight.tolist()


@each_release
def test_auto_classes_new_heads_and_the_stock_save(release, number, tmp_path):
    first, second = release(number).ranks.run(_options, tmp_path)
    assert first == second
    assert torch.tensor(first).shape == (3, 32)


def _lora(folder, listed):
    import peft

    def adapted(model, targets=("q_proj", "v_proj")):
        torch.manual_seed(1)
        settings = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
        return peft.get_peft_model(model, settings)

    def loss(model, rank):
        ids = torch.arange(3, 9 + rank)[None] * (rank + 1)
        return model(input_ids=ids, labels=ids).loss

    _quiet()
    reference = adapted(_model())
    ((loss(reference, 0) + loss(reference, 1)) / 2).backward()
    for model in (epweave.parallelize(adapted(_model())), adapted(epweave.parallelize(_model()))):
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        loss(wrapped, dist.get_rank()).backward()
        epweave.reduce_gradients(wrapped)
        assert_gradients(model, reference)

    own = folder / str(dist.get_rank())
    model.save_pretrained(own)
    assert_stored(own, peft.get_peft_model_state_dict(reference))
    with refused(match="PEFT adapters.*merge_and_unload"):
        epweave.save_pretrained(model.get_base_model(), folder / "merged")
    epweave.save_pretrained(model.merge_and_unload(), folder / "merged")
    merged = reference.merge_and_unload()
    again = type(merged).from_pretrained(folder / "merged")
    torch.testing.assert_close(again.state_dict(), merged.state_dict())
    if listed:
        adapted(epweave.parallelize(_model()), ["up_proj"]).save_pretrained(own)
        assert_stored(own, peft.get_peft_model_state_dict(adapted(_model(), ["up_proj"])))


@each_release
def test_lora_through_peft(release, number, tmp_path):
    release(number).ranks.run(_lora, tmp_path, number == "4.57")


def _sharded(folder):
    reference = _model()
    reference.generation_config.eos_token_id = None
    _stock_save(reference, folder / "stock")
    prompt = torch.arange(3, 9)[None]
    for axis in ("tp", "dp"):
        mesh = mesh_of(**{axis: 2})
        model = quietly(type(reference), folder / "stock", mesh=mesh)
        if axis == "tp":
            styles = {f"model.layers.*.self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
            styles["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
            parallelize_module(model, mesh, styles)
        else:
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=mesh)
        length = 3 + 2 * dist.get_rank() * (axis == "dp")
        outputs = [each.generate(prompt, max_new_tokens=length) for each in (model, reference)]
        assert torch.equal(*outputs)
        epweave.save_pretrained(model, folder / axis)
        assert_stored(folder / axis, stored(folder / "stock"))
        config = json.loads((folder / axis / "config.json").read_text())
        assert config["architectures"] == ["Qwen3MoeForCausalLM"]


def test_generating_and_saving_under_tensor_parallelism_and_fsdp2(release, tmp_path):
    release("5.17").ranks.run(_sharded, tmp_path)


def _prepare_the_example(folder):
    import tokenizers
    import transformers

    _stock_save(_model(), folder / "start")
    if dist.get_rank() == 0:
        words = tokenizers.models.WordLevel({chr(n): n for n in range(128)}, unk_token="?")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
        fast.save_pretrained(folder / "start")


def _losses_in_one_process(folder, text):
    import transformers

    ids = torch.tensor([list(text.encode()[:32])])
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [load(folder / name)(ids, labels=ids).loss.item() for name in ("start", "out/model")]


def test_the_example_under_torchrun(release, repository, tmp_path):
    _, rewritten, ranks = release("5.17")
    ranks.run(_prepare_the_example, tmp_path)
    text = "the quick brown fox jumps over. " * 8
    (tmp_path / "text.txt").write_text(text)
    path = os.pathsep.join([str(rewritten.parent), os.environ["PYTHONPATH"]])
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["start", "text.txt", "out", "--steps=8", "--length=32", "--lr=0.01"]
    done = subprocess.run(
        [*torchrun, repository / "docs/examples/finetune.py", *arguments],
        cwd=tmp_path,
        env={**os.environ, **settings, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    before, after = ranks.run(_losses_in_one_process, tmp_path, text)[0]
    assert f"step 1: loss {before:.3f}"[:-1] in done.stdout
    assert after < before - 1
    assert (tmp_path / "out/step-00000008/.metadata").is_file()
