"""Experts are found however they are made, and code that is cut out keeps its meaning."""

import symtable

import pytest

WEIGHS = "return sum(m(x) * self.router(x)[:, i] for i, m in enumerate(self.{}))"
CALLS = "return [m(x) for m in self.{}]"
FILLS = "for _ in range(num_experts):\n  {}.append(Net())"


def block(constructor, forward, before=""):
    constructor, forward = ("  " + text.replace("\n", "\n  ") for text in (constructor, forward))
    return (
        f"{before}\nclass Block(nn.Module):\n def __init__(self, given, num_experts):\n"
        f"{constructor}\n def forward(self, x):\n{forward}\n"
    )


def regions(project, source):
    project.write(source)
    blocks = project.explain()["blocks"]
    return {(r["experts"], r["runs"]) for found in blocks for r in found["regions"]}


FOUND = {
    "handed in by name": ("experts_a", "self.experts_a = given", CALLS),
    "handed in beside a router": ("pool", "self.router = Net()\nself.pool = given", WEIGHS),
    "another file's factory": ("pool", "self.router = Net()\nself.pool = lib.make(4)", WEIGHS),
    "appended": ("pool", "self.pool = nn.ModuleList()\n" + FILLS.format("self.pool"), CALLS),
    "appended to a variable": (
        "pool",
        f"made = []\n{FILLS.format('made')}\nself.pool = nn.ModuleList(made)",
        CALLS,
    ),
    "shared by tasks": (
        "experts_shared",
        "self.experts_shared = nn.ModuleList(given)\nself.task_gates = nn.ModuleDict()",
        CALLS,
    ),
    "beside a dead arm": (
        "experts",
        "self.experts = nn.ModuleList(given)",
        "if self.fused:\n  return self.experts(x)\n" + CALLS,
    ),
}


@pytest.mark.parametrize("how", FOUND)
def test_listed_experts_are_found_and_batched(project, how):
    name, constructor, forward = FOUND[how]
    assert regions(project, block(constructor, forward.format(name))) == {(name, "batched")}


def test_a_stack_that_a_function_makes_is_found(project):
    factory = "def fresh(n_experts):\n return nn.Parameter(torch.empty(n_experts, 8, 8)), 0\n"
    source = block("self.w, self.b = fresh(4)", "return x @ self.w[x.argmax(-1)]", factory)
    assert regions(project, source) == {("w", "batched")}


def test_what_stands_beside_the_experts_stays_on_every_rank(project):
    lists = "self.experts = nn.ModuleList(given)\nself.pool = nn.ModuleList(given)"
    forward = "x = sum(e(x) for e in self.experts)\n" + WEIGHS.format("pool")
    source = block(f"self.router = Net()\n{lists}", forward)
    assert regions(project, source) == {("experts", "batched")}


@pytest.mark.parametrize(
    ("context", "runs"),
    [
        ("record_function(f'expert {i}')", "batched"),
        ("torch.cuda.nvtx.range('expert')", "batched"),
        ("autocast(x.device.type, dtype=self.dtype)", "batched"),
        ("autocast('cpu', enabled=i > 0)", "stepwise"),
        ("autocast('cpu', enabled=next(self.flags))", "stepwise"),
        ("record_function('expert') as self.record", "stepwise"),
    ],
)
def test_a_context_around_the_call(project, context, runs):
    loop = f"for i, e in enumerate(self.experts):\n  with {context}:\n    out.append(e(x))"
    source = block("self.experts = nn.ModuleList(given)", f"out = []\n{loop}\nreturn out")
    assert regions(project, source) == {("experts", runs)}


@pytest.mark.parametrize(
    "forward",
    [
        "def through(scale):\n  return x @ self.w[x.argmax(-1)] * scale\nreturn through(2)",
        "return [x @ self.w[x.argmax(-1)] * scale for scale in (1, 2)][0]",
        "from lib import scale\nreturn scale(x @ self.w[x.argmax(-1)]) @ self.w[x.argmax(-1)]",
        "def inner(scale):\n  return [x @ self.w[i] * scale for i in range(4)]\nreturn inner(2)",
    ],
)
def test_no_generated_function_reads_a_global_in_place_of_a_variable(project, forward):
    constructor = "self.w = nn.Parameter(torch.empty(num_experts, 8, 8))"
    project.write(block(constructor, forward, "scale = 1"))
    project.ok("rewrite")
    assert project.states() == ["current"]
    tables = [symtable.symtable(project.read(), "model.py", "exec")]
    for table in tables:
        tables += table.get_children()
    functions = [table for table in tables if isinstance(table, symtable.Function)]
    assert not any("scale" in function.get_globals() for function in functions)


@pytest.mark.parametrize(
    "forward", ["return kernel(self.bank, x)", "return self.bank(x)", "return run(self, x)"]
)
def test_naming_the_experts_always_works(project, forward):
    (project.folder / "epweave.toml").write_text('[[boundary]]\nclass = "Block"\nexperts = "bank"')
    assert regions(project, block("self.bank = given", forward)) == {("bank", "gathered")}
    project.ok("rewrite")
    (project.folder / "epweave.toml").unlink()
    assert project.states() == ["current"]


def test_a_misspelt_name_is_an_error(project):
    (project.folder / "epweave.toml").write_text('[[boundary]]\nclass = "Block"\nexperts = "bnak"')
    project.write(block("self.bank = given", "return self.bank(x)"))
    assert "no attribute `bnak`" in project.fails("EP402", "rewrite")
