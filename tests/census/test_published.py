"""Checkpoints as they are published: on the Hub, quantised, and with more than the model uses."""

import contextlib
import functools
import json
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import assert_state
from mock_hub import NAME, TOKEN, pointed_at, serving
from test_checkpoints import assert_stored, quietly, refused, stored, write
from test_checkpoints_of_models import _quiet, _stock_save
from test_features import _model
from test_parallel_saving import experts_in, saved_by_this_rank
from test_unedited import own_modules_cache, remote_model

import epweave
from epweave._checkpoints.loading import load_into
from epweave._checkpoints.tensor_files import TensorFiles
from epweave._compat.versions import supported
from epweave._sharding.tensor import is_packed

OLD, NEW = "1" * 40, "2" * 40
each_release_5 = pytest.mark.parametrize("number", ["5.17", "5.27"])


@contextlib.contextmanager
def told(*texts):
    """Rank 0 is warned of exactly these, and other ranks of nothing."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(w.message) for w in caught if w.category is epweave.ExpertParallelWarning]
    assert len(said) == len(texts) * (dist.get_rank() == 0), said
    assert all(text in message for text, message in zip(texts, said, strict=False)), said


def _versions(seed):
    model = _model()
    model.lm_head.weight.data += seed
    return model


def _publish(folder):
    for seed, place in enumerate(("old", "new", "new/tuned")):
        _stock_save(_versions(seed), folder / place, max_shard_size="100KB")


def _from_the_hub(address, seed, **options):
    import transformers

    with pointed_at(address), told():
        model = quietly(transformers.AutoModelForCausalLM, NAME, **options)
    assert model.name_or_path == NAME
    assert_state(model, _versions(seed))


def _not_from_the_hub(address, message, **options):
    import transformers

    with pointed_at(address), pytest.raises(Exception, match=message):
        quietly(transformers.AutoModelForCausalLM, NAME, **options)


def _own_caches(address, folder):
    _from_the_hub(address, 1, token=TOKEN, cache_dir=folder / str(dist.get_rank()))


@each_release_5
def test_the_options_of_the_hub(unedited, number, tmp_path):
    ranks = unedited(number)
    ranks.run(_publish, tmp_path)
    commits, refs = {OLD: tmp_path / "old", NEW: tmp_path / "new"}, {"main": NEW, "v1": OLD}
    with serving(commits, refs) as (address, downloads):
        given = {"token": TOKEN, "cache_dir": tmp_path / "cache"}
        load = functools.partial(ranks.run, _from_the_hub, address, **given)
        fail = functools.partial(ranks.run, _not_from_the_hub, address, **given)
        fail("no safetensors weights were found", local_files_only=True)
        fail("401", token="another")
        fail("404", revision="v2")
        load(0, revision="v1")
        assert sorted(downloads) == sorted(path.name for path in (tmp_path / "old").iterdir())
        load(1)
        load(2, subfolder="tuned")
        downloads.clear()
        load(0, revision="v1", local_files_only=True, token=None)
        load(1)
        assert downloads == []
        load(0, revision=OLD, force_download=True)
        shards = sorted(name for name in downloads if name.endswith(".safetensors"))
        assert shards == sorted(path.name for path in (tmp_path / "old").glob("*.safetensors"))

        refs["then"] = {"main": OLD}
        ranks.run(_own_caches, address, tmp_path)


def _pinned_code(address, folder):
    import transformers

    _quiet()
    ids, outputs = torch.arange(9)[None], []
    given = {"token": TOKEN, "cache_dir": folder / "cache", "trust_remote_code": True}
    for options in ({"revision": "v1"}, {}, {"code_revision": "v1"}):
        with pointed_at(address), own_modules_cache(folder / "modules"):
            model = quietly(transformers.AutoModel, NAME, **given, **options)
            outputs.append(model(ids))
            epweave.save_pretrained(model, folder / "saved")
    assert torch.equal(outputs[1], 2 * outputs[0])
    assert torch.equal(outputs[2], outputs[0])


@each_release_5
def test_remote_code_is_that_of_the_revision(unedited, number, tmp_path):
    commits = {OLD: remote_model(tmp_path / "old"), NEW: remote_model(tmp_path / "new")}
    code = tmp_path / "new/modeling_toy.py"
    code.write_text(code.read_text().replace("SCALE = 1", "SCALE = 2"))
    with serving(commits, {"main": NEW, "v1": OLD}) as (address, _):
        unedited(number).run(_pinned_code, address, tmp_path)
    for path in commits[OLD].glob("*.py"):
        assert (tmp_path / "saved" / path.name).read_bytes() == path.read_bytes()


def _nothing_in_silence(folder):
    _publish(folder)
    cls = type(_model())
    assert_state(quietly(cls, folder / "new", subfolder="tuned"), _versions(2))
    with told("`revision` has no effect"):
        model = quietly(cls, folder / "old", revision="v1", torch_dtype="bfloat16")
    assert model.dtype == torch.bfloat16
    for name in ("proxies", "variant"):
        with refused(match=f"cannot load a parallel model with `{name}`"):
            quietly(cls, folder / "old", **{name: "value"})
    with refused(match="it cannot quantise a model"):
        quietly(cls, folder / "old", quantization_config={"load_in_8bit": True})

    # A layer for multi-token prediction, which the class tells transformers to pass over.
    write(stored(folder / "new/tuned") | {"mtp.weight": torch.ones(2)}, folder / "old")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cls, "_keys_to_ignore_on_load_unexpected", ["mtp"])
        with told("model.safetensors is read, and not"):
            assert_state(quietly(cls, folder / "old"), _versions(2))
    with told("model.safetensors is read, and not", "does not use `mtp.weight`, which epweave"):
        quietly(cls, folder / "old")
    both = stored(folder / "new") | {"norm.weight": torch.ones(32)}
    with refused(match="are all names for `model.norm.weight`"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quietly(cls, write(both, folder / "old"))


def test_no_option_or_tensor_is_dropped_in_silence(unedited, tmp_path):
    unedited("5.17").run(_nothing_in_silence, tmp_path)


def _into_a_live_model(folder):
    model = epweave.parallelize(_versions(0))
    for parameter in (before := list(model.parameters())):
        parameter.data.zero_()
    epweave.save_pretrained(epweave.parallelize(_versions(1)), folder)
    load_into(model, folder)
    assert_state(model, _versions(1))
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    state = {key: value.clone() for key, value in stored(folder).items() if "lm_head" not in key}
    with refused(match="it lacks `lm_head.weight`"):
        load_into(model, write(state, folder / "part"))


@pytest.mark.parametrize("number", ["5.17", "4.57"])
def test_loading_into_a_parallel_model(release, number, tmp_path):
    release(number).ranks.run(_into_a_live_model, tmp_path)


def _own_experts(folder):
    stock = stored(_stock_save(_model(), folder / "stock"))
    model = epweave.parallelize(_model())
    sent, send = [], dist.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "send", lambda *a, **k: sent.append(a[0].nbytes) or send(*a, **k))
        events = saved_by_this_rank(model, folder / "ours")
    assert experts_in(events) == list(epweave.local_experts(model.model.layers[0].mlp))
    assert sum(sent) <= sum(value.nbytes for key, value in stock.items() if "experts" not in key)
    assert_stored(folder / "ours", stock)


@each_release_5
def test_stacked_experts_with_keys_of_their_own_do_not_travel(unedited, number, tmp_path):
    unedited(number).run(_own_experts, tmp_path)


def _other_versions():
    model = _model()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.__version__", "5.12.0")
        patch.setattr("torch.__version__", "2.99.0")  # Judged by what it has, and so not named.
        with told(f"supports transformers {supported('transformers')}, and this is 5.12.0"):
            epweave.parallelize(model)


def test_an_unknown_transformers_is_named_at_the_start(unedited):
    unedited("5.17").run(_other_versions)


def _quantised(folder, state, settings):
    """Puts other weights and a `quantization_config` into a stock checkpoint."""
    dist.barrier()
    if dist.get_rank() == 0:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return write(state, folder)


def _check_dequantised(cls, folder, expected):
    """`expected` is the state on disk of the same model, unquantised."""
    kept = quietly(cls, folder)
    matrices = [p for name, p in kept.named_parameters() if "bias" not in name]
    assert {is_packed(p) for p in matrices if hasattr(p, "to_local")} == {True}
    epweave.save_pretrained(kept, folder / "kept")
    torch.testing.assert_close(stored(folder / "kept"), expected, rtol=0, atol=0)
    sizes, read = [], TensorFiles.read

    def counted(files, key, rows=None):
        tensor = read(files, key, rows)
        sizes.append(tensor.nbytes * ("experts." in key and "shared" not in key))
        return tensor

    with pytest.MonkeyPatch.context() as patch, told():
        patch.setattr(TensorFiles, "read", counted)
        model = quietly(cls, folder, dequantize=True)
    whole = sum(
        t.nbytes for k, t in stored(folder).items() if "experts." in k and "shared" not in k
    )
    assert sum(sizes) == whole / 2
    epweave.save_pretrained(model, folder / "plain")
    torch.testing.assert_close(stored(folder / "plain"), expected, rtol=0, atol=0)
    assert "quantization_config" not in (folder / "plain/config.json").read_text()


def _fp8(folder, name, block):
    import transformers

    reference = _model(name)
    expected = {k: v.clone() for k, v in stored(_stock_save(reference, folder)).items()}
    state = dict(expected)
    for key in sorted(key for key in state if "proj" in key and key.endswith(".weight")):
        rows, columns = state[key].shape
        scales = 0.01 + torch.rand(-(-rows // block[0]), -(-columns // block[1]))
        each = torch.kron(scales, torch.ones(block))[:rows, :columns]
        state[key] = (state[key] / each).to(torch.float8_e4m3fn)
        state[f"{key}_scale_inv"], expected[key] = scales, state[key].float() * each
    with refused(match="scales such as .* no `quantization_config`"):
        dist.barrier()
        quietly(type(reference), write(state, folder))
    settings = {"quant_method": "fp8", "weight_block_size": block}
    _check_dequantised(
        transformers.AutoModelForCausalLM, _quantised(folder, state, settings), expected
    )
    if block == [8, 8]:  # transformers takes no blocks that are cut short.
        asked = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
        stock = type(reference).from_pretrained(folder, **asked)
        assert_state(quietly(type(reference), folder, **asked), stock)


@pytest.mark.parametrize(
    ("number", "name", "block"),
    [
        ("5.17", "qwen3_moe", [8, 8]),
        ("5.17", "deepseek_v3", [12, 20]),
        ("5.27", "qwen3_moe", [8, 8]),
    ],
)
def test_fp8(unedited, number, name, block, tmp_path):
    unedited(number).run(_fp8, tmp_path, name, block)


def _mxfp4(folder):
    reference = _model("gpt_oss", intermediate_size=64).bfloat16()
    expected = {k: v.clone() for k, v in stored(_stock_save(reference, folder)).items()}
    state = dict(expected)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    for key in sorted(key for key in state if key.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = state.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(120, 126, codes.shape[:-1])
        state[f"{key}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        state[f"{key}_scales"] = exponents.to(torch.uint8)
        numbers = values[codes] * 2.0 ** (exponents[..., None] - 127)
        expected[key] = numbers.flatten(2).mT.bfloat16()
    _check_dequantised(
        type(reference), _quantised(folder, state, {"quant_method": "mxfp4"}), expected
    )
    with refused(match=r"quantised \(gptq\).*FP8 or MXFP4"):
        quietly(
            type(reference), _quantised(folder, state, {"quant_method": "gptq"}), dequantize=True
        )


def test_mxfp4(unedited, release, tmp_path):
    for at, ranks in enumerate((unedited("5.17"), unedited("5.27"), release("4.57").ranks)):
        ranks.run(_mxfp4, tmp_path / str(at))


def _fully_sharded(folder):
    import transformers

    reference = _model()
    stock = _stock_save(reference, folder / "stock")
    model = quietly(transformers.AutoModelForCausalLM, stock, 1, fully_shard=True)
    own = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert own == reference.num_parameters() / 2
    ids = torch.arange(3, 9)[None]
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    epweave.save_pretrained(model, folder / "ours")
    assert_stored(folder / "ours", stored(stock))

    with told("lacks `score.weight`", "does not use `lm_head.weight`"):
        model = quietly(transformers.AutoModelForSequenceClassification, stock, fully_shard=True)
    head = model.score.weight.full_tensor()
    assert not torch.equal(*head)
    assert model(ids).logits.isfinite().all()


def test_converters_and_new_heads_under_fully_shard(unedited, tmp_path):
    unedited("5.17").run(_fully_sharded, tmp_path)


def _listed_in_four_bits(folder):
    """transformers 4 quantises these experts itself, since they are linear layers."""
    import transformers

    from epweave._sharding.packed import Packed

    cls = type(reference := _model("qwen3_moe"))
    _stock_save(reference, folder)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    stock = cls.from_pretrained(folder, quantization_config=settings, dtype=torch.float32)
    model = quietly(cls, folder, quantization_config=settings)
    assert all(map(is_packed, epweave.expert_parameters(model)))
    copies, decoded, ids = [], Packed.decoded, torch.arange(12)[None]

    def watched(packed):
        copies.append(weakref.ref((part := decoded(packed)).untyped_storage()))
        return part

    for each in (stock, model, model):
        each.zero_grad()
        with mock.patch.object(Packed, "decoded", watched):
            loss = each(ids, labels=ids).loss
        assert not any(copy() is not None for copy in copies)
        loss.backward()
    assert copies
    torch.testing.assert_close(*(m.get_input_embeddings().weight.grad for m in (model, stock)))


def test_listed_experts_in_four_bits(release, tmp_path):
    release("4.57").ranks.run(_listed_in_four_bits, tmp_path)
