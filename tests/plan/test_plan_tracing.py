"""Constructors written in many ways: each is planned as torch builds it, or not at all."""

import json
import random
import textwrap
import types

import pytest
import torch

PRELUDE = """
import copy, math, os
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, count, width=8):
        super().__init__()
        self.gate = nn.Linear(width, count)
        self.experts = nn.ModuleList([nn.Linear(width, width) for _ in range(count)])

    def forward(self, x):
        chosen = self.gate(x).argmax(-1)
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            out[chosen == i] += expert(x[chosen == i])
        return out

class Wide(Block):
    def __init__(self, *args, factor=2, **kwargs):
        super().__init__(*args, width=8 * factor, **kwargs)

    @property
    def size(self):
        return len(self.experts)

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
"""
CONFIG = {"architectures": ["Model"], "num_experts": 4, "depth": 5, "pattern": "dmdmm"}


@pytest.fixture
def write(tmp_path):
    def run(body):
        source = PRELUDE + textwrap.indent(textwrap.dedent(body), " " * 8) + "\n"
        (tmp_path / "model.py").write_text(source)
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        return source

    return run


def assert_as_torch_builds_it(source, planned):
    names = {}
    exec(source, names)
    with torch.device("meta"):
        model = names["Model"](types.SimpleNamespace(**CONFIG))
    blocks = {n: m for n, m in model.named_modules() if isinstance(m, names["Block"])}
    experts = {id(p): p.numel() for block in blocks.values() for p in block.experts.parameters()}
    assert [boundary["fqn"] for boundary in planned["boundaries"]] == list(blocks)
    assert planned["parameters"] == {
        "expert": sum(experts.values()),
        "total": sum(parameter.numel() for parameter in model.parameters()),
        "exact": True,
    }


FOLLOWED = {
    "a pattern": """
        kinds = {"d": lambda: nn.Linear(8, 8), "m": lambda: Block(config.num_experts)}
        self.layers = nn.Sequential(*[kinds[letter]() for letter in config.pattern])""",
    "a loop that skips and stops": """
        self.layers = nn.ModuleDict()
        for i in range(config.depth, -1, -1):
            if i % 2: continue
            if i == 0: break
            self.layers[f"layer_{i}"] = Block(i)""",
    "setattr and add_module": """
        for i, count in enumerate((2, 3), start=1):
            setattr(self, "moe" + str(i), Block(count))
        self.add_module("last", Wide(config.num_experts, factor=3))
        self.extra = nn.Parameter(torch.zeros(self.last.size, 2))""",
    "one block used twice": "self.layers = nn.ModuleList([Block(2)] * 3)",
    "deep copies": """
        first = Block(2)
        self.layers = nn.ModuleList(copy.deepcopy(first) for _ in range(3))""",
    "one of many alike is changed": """
        self.layers = nn.ModuleList([Block(3) for _ in range(3)])
        self.layers[1].gate = nn.Linear(100, 3, bias=False)
        self.layers[2].experts[0].bias = None
        self.layers[0].gate.weight = self.layers[2].gate.weight""",
    "alike but for a counter": """
        counts = [2, 3, 4]
        self.layers = nn.ModuleList([Block(counts.pop()) for _ in range(3)])""",
    "alike, around a shared part": """
        shared = nn.Linear(8, 8)
        self.layers = nn.ModuleList([nn.Sequential(shared, Block(2)) for _ in range(3)])
        self.rest = nn.ModuleList([nn.Sequential(shared, nn.Linear(3, 3)) for _ in range(3)])""",
    "replaced and deleted": """
        self.a, self.b, self.c = Block(2), Block(3), Block(4)
        del self.a
        self.b = None
        self.unregistered = [Block(5)]""",
    "an initialiser": """
        self.moe = Block(2)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight)
                module.bias.data.zero_()""",
    "a condition that does not matter": """
        if torch.cuda.is_available():
            self.scale = 1
        else:
            self.scale = 2
        if os.environ.get("EPWEAVE_NEVER_SET"):
            raise ValueError
        self.register_buffer("mask", torch.tril(torch.ones(4, 4)))
        self.moe = Block(int(math.ceil(config.depth / 2)))""",
}


@pytest.mark.parametrize("body", FOLLOWED.values(), ids=FOLLOWED)
def test_what_can_be_followed_is_exact(write, plan, body):
    source = write(body)
    assert_as_torch_builds_it(source, plan(".", "--ep", 2))


def test_arithmetic_is_pythons(write, plan):
    rng = random.Random(0)

    def expression(depth):
        if depth == 0:
            return rng.choice([f"({rng.randint(-9, 9)})", "config.depth", "2.5", "True"])
        a, b, c = (expression(depth - 1) for _ in range(3))
        symbol = rng.choice(["+", "-", "*", "//", "%", "/", "<", ">=", "==", "!=", "and", "or"])
        return rng.choice(
            [f"({a} {symbol} {b})"] * 6
            + [f"({a} if {b} else {c})", f"max({a}, {b})", f"round({a})", f"(not {a})"]
            + [f"({a} not in [{b}, {c}])", f"sum(list(range(7))[int({a}):int({b}):-2])"]
        )

    lines = ["self.moe = Block(2)"]
    while len(lines) < 300:
        size = f"int(abs({expression(3)} * 7)) % 1009"
        try:
            eval(size, {"config": types.SimpleNamespace(**CONFIG)})
        except ZeroDivisionError:
            continue
        lines.append(f"self.p{len(lines)} = nn.Parameter(torch.empty({size}))")
    source = write("\n".join(lines))
    assert_as_torch_builds_it(source, plan(".", "--ep", 2))


NOT_FOLLOWED = {
    "an unknown condition": 'self.b = Block(2) if os.environ.get("X") else nn.Linear(8, 8)',
    "an unknown branch": 'if os.environ.get("X"):\n    self.b = Block(2)',
    "an early return": 'if os.environ.get("X"):\n    return\nself.b = Block(2)',
    "an unknown count": 'self.b = Block(int(os.environ["X"]))',
    "an unknown width": 'self.b = Block(2, int(os.environ["X"]))',
    "an unknown depth": "self.b = nn.ModuleList(Block(2) for _ in range(config.missing))",
    "an unknown loop": "for _ in os.listdir():\n    self.a.experts.append(nn.Linear(8, 8))",
    "an unknown name": 'setattr(self, os.environ["X"], Block(2))',
    "an unknown owner": "config.missing.b = Block(2)",
    "a handler": "try:\n    self.b = Block(2)\nexcept ImportError:\n    self.b = None",
    "unseen code with the config": "import vendor\nself.b = vendor.build(config)",
    "unseen code with the model": "import vendor\nvendor.patch(self)",
    "a wrapper": "self.b = torch.compile(Block(2))",
    "an insertion": "self.b = nn.ModuleList()\nself.b.insert(0, Block(2))",
    "an insertion in a list": "b = []\nb.insert(0, Block(2))\nself.b = nn.ModuleList(b)",
    "a removal": "self.a.experts.pop(0)",
    "a search and replace": "for name, _ in self.named_children():\n    setattr(self, name, None)",
    "a search and removal": "for module in self.modules():\n    module.a = None",
    "an exception": "assert config.depth == 6",
    "no end": "while True:\n    pass",
    "endless recursion": "self.b = Model(config)",
}


@pytest.mark.parametrize("body", NOT_FOLLOWED.values(), ids=NOT_FOLLOWED)
def test_what_cannot_be_followed_asks_for_a_record(write, refusal, body):
    write("self.a = Block(2)\n" + body)
    message = refusal("plan", ".", "--ep", 2)
    assert "error EP511" in message
    assert "python -m epweave record" in message


def test_an_unknown_dense_part_makes_the_total_an_estimate(write, run_epweave):
    write("import vendor\nself.moe = Block(4)\nself.norm = vendor.Norm(8)")
    done = run_epweave("plan", ".", "--ep", "2", "--json")
    assert json.loads(done.stdout)["parameters"] == {"expert": 288, "total": 324, "exact": False}
    assert b"warning EP513: cannot tell the size of `norm`" in done.stderr


def test_a_header_fills_in_an_unknown_part(write, plan, tmp_path):
    from safetensors.torch import save_file

    write("import vendor\nself.moe = Block(4)\nself.norm = vendor.Norm(8)")
    save_file({"norm.scale": torch.ones(8, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    planned = plan(".", "--ep", 1)
    assert planned["parameters"] == {"expert": 288, "total": 332, "exact": True}
    assert planned["prediction"]["weights_by_rank"] == [332 * 2]


def test_a_refused_block_is_an_error(write, refusal, tmp_path):
    source = write("self.moe = Block(4)")
    (tmp_path / "model.py").write_text(source.replace("return out", "yield out"))
    assert "error EP512: `moe` is a Block, which is refused (EP209)" in refusal(
        "plan", ".", "--ep", 2
    )


def test_a_model_may_span_files(write, plan, tmp_path):
    source = write("self.moe = Wide(config.num_experts)")
    blocks, model = source.split("class Model")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/blocks.py").write_text(blocks)
    (tmp_path / "model.py").write_text(f"from .parts.blocks import *\nclass Model{model}")
    planned = plan(".", "--ep", 2)
    assert_as_torch_builds_it(source, planned)
    assert planned["boundaries"][0]["class"] == "Wide"
    assert planned["boundaries"][0]["source_classes"] == ["Block"]


NESTED_CONFIGS = """
from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

class PartConfig(PreTrainedConfig):
    count: int = 2

class WholeConfig(PreTrainedConfig):
    model_type = "whole"
    sub_configs_defaults = {
        "given": SubConfigSpec(config_class=PartConfig),
        "missing": SubConfigSpec(config_class=PartConfig, init_kwargs={"count": 6}),
        "absent": SubConfigSpec(config_class=PartConfig, optional=True),
    }
    given: dict | None = None
    missing: dict | None = None
    absent: dict | None = None

Model.config_class = WholeConfig
"""


def test_nested_configs_are_read_as_their_specs_say(write, plan, tmp_path):
    parts = "[config.given, config.missing, config.absent]"
    source = write(f"self.moe = nn.ModuleList(Block(p.count) for p in {parts} if p is not None)")
    (tmp_path / "model.py").write_text(source + NESTED_CONFIGS)
    config = CONFIG | {"model_type": "whole", "given": {"count": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    boundaries = plan(".", "--ep", 1)["boundaries"]
    assert [len(boundary["experts_by_rank"][0]) for boundary in boundaries] == [4, 6]
