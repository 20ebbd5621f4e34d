"""What is judged to fit, and the search for a layout that does. test_peak.py measures it."""

import json
import os
import struct
import subprocess
import sys

import pytest
from manual import example

GIB = 2**30
QWEN3_235B = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
QWEN3_235B |= {"hidden_size": 4096, "num_hidden_layers": 94, "vocab_size": 151936}
QWEN3_235B |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
QWEN3_235B |= {"torch_dtype": "bfloat16"}
QWEN3_30B = QWEN3_235B | {"hidden_size": 2048, "num_hidden_layers": 48}
QWEN3_30B |= {"num_attention_heads": 32, "moe_intermediate_size": 768}
GRANITE_1B = {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
GRANITE_1B |= {"hidden_size": 1024, "num_hidden_layers": 24, "vocab_size": 49155}
GRANITE_1B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
GRANITE_1B |= {"num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 512}
GRANITE_1B |= {"torch_dtype": "bfloat16"}


@pytest.fixture
def hub_folder(tmp_path):
    """A folder with nothing but a config, as the Hub has for a model of transformers."""

    def make(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return make


def test_mixed_precision_has_sixteen_bytes_for_each_weight(hub_folder, plan):
    flags = [hub_folder(QWEN3_235B), "--world-size", 32, "--shard-dense", "--recompute", "full"]
    flags += ["--ep", 32, "--tp", 1, "--pp", 1, "--memory", "80GiB", "--optimizer", "adamw-fused"]
    flags += ["--shard-experts"]
    narrow = plan(*flags)["prediction"]["ranking"][0]
    assert narrow == plan(*flags, "--precision", "bf16")["prediction"]["ranking"][0]
    assert narrow["fits"]
    prediction = plan(*flags, "--precision", "mixed")["prediction"]
    row = prediction["ranking"][0]
    state = row["weights"] + row["gradients"] + row["optimizer"]
    assert state == pytest.approx(235.09e9 * 16 / 32, rel=0.001)
    assert row["activations"] == narrow["activations"]
    assert prediction["peak"] == row["peak"] == row["memory"] > state
    assert not row["fits"]
    parts = [value for key, value in prediction["at_peak"].items() if key != "moment"]
    assert sum(parts) == pytest.approx(prediction["peak"], abs=len(parts))


def test_experts_are_sharded_over_their_replicas(model_folder, plan):
    flags = [model_folder(), "--world-size", 8, "--ep", 2, "--shard-dense", "--shard-experts"]
    planned = plan(*flags)
    assert planned["prediction"]["weights_by_rank"] == [4 * planned["parameters"]["total"] // 8] * 2


def test_the_cache_grows_with_its_tokens(hub_folder, plan):
    flags = [hub_folder(QWEN3_235B), "--ep", 8, "--inference", "--cached-tokens", 100_000]
    assert plan(*flags)["prediction"]["at_peak"]["kv_cache"] == 100_000 * 94 * 2 * 4 * 128 * 2


def test_tp_and_pp_are_searched_when_nothing_fits(hub_folder, plan, run_epweave):
    flags = [hub_folder(QWEN3_235B), "--world-size", 128, "--inference", "--memory", "14GiB"]

    def fits(tp, pp):
        words = map(str, [*flags, "--tp", tp, "--pp", pp])
        return run_epweave("plan", *words).returncode == 0

    planned = plan(*flags)
    tp, pp = (planned["parallel_dims"][key] for key in ("tp_size", "pp_size"))
    assert tp * pp > 1
    assert planned["prediction"]["peak"] <= 14 * GIB
    assert planned == plan(*flags, "--tp", tp, "--pp", pp) | {"prediction": planned["prediction"]}
    assert not any(fits(t, p) for t in (1, 2, 4) for p in (1, 2, 4) if t * p < tp * pp)
    assert plan(*flags, "--tp", 1)["parallel_dims"]["tp_size"] == 1
    assert plan(*flags, "--pp", 1)["parallel_dims"]["pp_size"] == 1

    done = run_epweave("plan", *map(str, flags), "--memory", "1GiB")
    assert done.returncode == 2
    assert b"EP521: nothing fits" in done.stderr
    assert b"it still needs" in done.stderr


def test_sharding_is_tried_before_a_pipeline(hub_folder, plan, run_epweave):
    flags = [hub_folder(QWEN3_30B), "--world-size=8", "--memory=40GiB", "--recompute=full"]
    planned = plan(*flags)
    assert planned == plan(*flags, "--shard-dense", "--shard-experts")
    assert (planned["parallel_dims"]["dp_size"], planned["prediction"]["shard_dense"]) == (8, True)
    advice = b"fits only with --shard-dense --shard-experts"
    assert advice in run_epweave("plan", *flags).stdout
    assert advice in run_epweave("plan", *flags, "--json").stderr
    assert not plan(*flags, "--memory=80GiB")["prediction"]["shard_dense"]
    hub_folder(QWEN3_235B)
    both = plan(*flags, "--world-size=128", "--memory=80GiB", "--tokens=32768")
    assert (both["parallel_dims"]["pp_size"], both["prediction"]["shard_dense"]) == (4, True)


def test_lora_trains_only_adapters(hub_folder, plan):
    flags = [hub_folder(QWEN3_30B), "--world-size", 8, "--recompute", "full", "--lora-rank", 16]
    prediction = plan(*flags, "--memory", "24GiB")["prediction"]
    assert 18 * GIB < prediction["peak"] < 20 * GIB
    row = prediction["ranking"][0]
    assert (row["ep_size"], prediction["shard_dense"]) == (8, False)
    attention = 2 * (2048 + 4096) + 2 * (2048 + 512)
    widths = attention + (2048 + 128) + 16 * ((2048 + 1536) + (768 + 2048))
    assert row["gradients"] == 4 * 16 * 48 * widths
    # With its adapters off, the model is its own reference.
    assert plan(*flags, "--reference-model")["prediction"]["peak"] == prediction["peak"]


def test_a_reference_model_and_eight_bit_moments(hub_folder, plan):
    def row(*flags):
        return plan(hub_folder(QWEN3_30B), "--ep", 8, *flags)["prediction"]["ranking"][0]

    plain, both = row(), row("--reference-model", "--optimizer", "adamw-8bit")
    assert (both["weights"], both["gradients"]) == (2 * plain["weights"], plain["gradients"])
    assert both["optimizer"] == pytest.approx(plain["weights"] / 2 * (2 + 8 / 256))


@pytest.mark.parametrize(
    ("method", "words", "bits"),
    [(None, [], 4.5), ("mxfp4", [], 4.25), ("fp8", [], 8), ("fp8", ["nf4"], 4.5)],
)
def test_quantised_experts_are_frozen(hub_folder, run_epweave, method, words, bits):
    config = QWEN3_30B | ({"quantization_config": {"quant_method": method}} if method else {})
    done = run_epweave("plan", hub_folder(config), "--quantize-experts", *words, "--ep=8", "--json")
    assert (done.returncode, done.stderr) == (0, b"")
    planned = json.loads(done.stdout)
    counts, row = planned["parameters"], planned["prediction"]["ranking"][0]
    assert row["gradients"] == 2 * (counts["total"] - counts["expert"])
    assert row["weights"] - row["gradients"] == pytest.approx(counts["expert"] * bits / 64, 0.001)


def test_a_name_on_the_hub_is_found_in_the_cache(plan, refusal, run_epweave, tmp_path, monkeypatch):
    download, command = example("docs/planning.md", "sh", "hf download").splitlines()
    name, *flags = command.split()[2:]
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert f"`{download}`" in refusal("plan", name, *flags)
    model = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    for revision, config in [("0" * 40, QWEN3_235B), ("1" * 40, GRANITE_1B)]:
        (model / "snapshots" / revision).mkdir(parents=True)
        (model / revision).write_text(json.dumps(config))
        (model / "snapshots" / revision / "config.json").symlink_to(f"../../{revision}")
    (model / "refs").mkdir()
    (model / "refs/main").write_text("1" * 40)
    assert plan(name, *flags) == plan(model / "snapshots" / ("1" * 40), *flags)
    table = example("docs/planning.md", "text", "fits")
    assert table in run_epweave("plan", name, *flags).stdout.decode()


def test_records_give_the_same_peak_in_any_order(hub_folder, plan):
    config = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    folder = hub_folder(config | {"num_hidden_layers": 12, "dtype": "bfloat16"})
    records = folder / "records.json"
    subprocess.run([sys.executable, "-m", "epweave", "record", folder, "-o", records], check=True)
    flags = [folder, "--world-size", 64, "--pp", 2, "--shard-dense", "--recompute", "full"]
    assert plan(*flags, "--records", records) == plan(*flags)
    records.write_text(json.dumps(json.loads(records.read_text()), sort_keys=True))
    assert plan(*flags, "--records", records) == plan(*flags)


@pytest.mark.parametrize(("heads", "shared", "tp"), [(64, 4, 3), (64, 4, 128), (48, 6, 4)])
def test_tp_must_divide_the_heads(hub_folder, refusal, heads, shared, tp):
    folder = hub_folder(QWEN3_235B | {"num_attention_heads": heads, "num_key_value_heads": shared})
    said = refusal("plan", folder, "--dp", 2, "--tp", tp)
    assert f"EP520: tp is {tp}, which does not divide the model's {heads} attention heads" in said


@pytest.mark.parametrize("sign", ["config", "checkpoint"])
def test_a_quantised_checkpoint_is_planned_as_it_loads(hub_folder, run_epweave, sign):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2}
    if sign == "config":
        config["quantization_config"] = {"quant_method": "mxfp4"}
    folder = hub_folder(config)
    if sign == "checkpoint":
        blocks = {"dtype": "U8", "shape": [64, 16], "data_offsets": [0, 1024]}
        scales = {"dtype": "F32", "shape": [64], "data_offsets": [1024, 1280]}
        header = json.dumps({"blocks": blocks, "scales": scales}).encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    for flags, dtype, width in [([], "bfloat16", 2), (["--precision", "mixed"], "float32", 4)]:
        done = run_epweave("plan", folder, "--ep", "1", "--json", *flags)
        assert "warning EP515: the checkpoint is quantised" in done.stderr.decode()
        assert f"loaded as {dtype}" in done.stderr.decode()
        planned = json.loads(done.stdout)
        assert planned["prediction"]["weights_by_rank"] == [width * planned["parameters"]["total"]]


def test_the_installed_transformers_is_the_one_that_python_imports(
    hub_folder, run_epweave, transformers_4
):
    folder = hub_folder(QWEN3_235B | {"num_hidden_layers": 2})
    (folder / "convert.py").write_text("print('not the model')\n")
    (folder / "importlib.py").write_text("open('was_run', 'w')\n")
    (folder / "transformers.py").write_text("open('was_run', 'w')\n")

    def form(**environment):
        done = run_epweave("plan", ".", "--ep", "2", "--json", env=os.environ | environment)
        assert (done.returncode, done.stderr) == (0, b"")
        return json.loads(done.stdout)["boundaries"][0]["form"]

    assert form() == "routed"
    assert form(PYTHONPATH=str(transformers_4)) == "loop"
    assert not (folder / "was_run").exists()


def test_a_model_that_transformers_lacks_is_estimated(hub_folder, run_epweave):
    folder = hub_folder(QWEN3_235B | {"architectures": ["LaterForCausalLM"]})
    done = run_epweave("plan", folder, "--ep", "2")
    assert done.returncode == 0
    assert b"warning EP510" in done.stderr


def test_precision_and_dtype(model_folder, plan, refusal, tmp_path):
    flags = [model_folder(), "--ep", 2]
    narrow = plan(*flags, "--dtype", "bfloat16")
    assert "leave out --dtype" in refusal("plan", *flags, "--dtype=float16", "--precision=mixed")
    settings = tmp_path / "epweave.toml"
    settings.write_text('[parallel]\nprecision = "mixed"\n')
    assert plan(*flags)["prediction"]["mixed_precision"]
    assert plan(*flags, "--dtype", "bfloat16") == narrow
    settings.write_text('[parallel]\nrecompute = "ful"\n')
    assert "unknown recompute `ful`; did you mean `full`?" in refusal("plan", *flags)
