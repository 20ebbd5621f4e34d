"""The manual's links, and its examples for a shell. Those in Python are in tests/trainers."""

import ast
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from manual import PAGES, ROOT, blocks, example

import epweave


@pytest.fixture
def shell(binary, tmp_path):
    path = os.pathsep.join([str(binary.parent), str(Path(sys.executable).parent), os.defpath])
    settings = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo"}

    def run(script, flags="-ec"):
        options = {"cwd": tmp_path, "env": settings, "capture_output": True, "text": True}
        done = subprocess.run(["bash", flags, script], check=False, timeout=300, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def _prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def _anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", _prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        text = re.sub(r"`[^`]*`", "", _prose(page))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\((docs/[^)#]*)", PAGES[0].read_text())}
    assert set(PAGES[1:]) <= linked


def _public(module):
    source = ROOT / "src/python/epweave" / f"{module.replace('.', '/')}.py"
    nodes = ast.parse(source.read_text()).body
    return {node.name: node for node in nodes if not getattr(node, "name", "_").startswith("_")}


def _arguments(node):
    if isinstance(node, ast.ClassDef):
        fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
        made = [each for each in node.body if getattr(each, "name", "") == "__init__"]
        return _arguments(made[0]) if made else fields
    names = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
    return [name for name in names if name not in {"self", "args", "kwargs"}]


def test_every_python_call_is_listed_with_its_arguments():
    """From the source, since importing them all takes seconds."""
    calls = {name: _public(module)[name] for name, module in epweave._EXPORTS.items()}
    for path in ROOT.glob("src/python/epweave/integrations/[a-z]*.py"):
        for name, node in _public(f"integrations.{path.stem}").items():
            if isinstance(node, ast.ClassDef):
                calls[f"integrations.{path.stem}.{name}"] = node

    page = _prose(ROOT / "docs/api.md")
    assert set(re.findall(r"(?m)^`epweave\.([\w.]+)", page)) == set(calls)
    missing = []
    for name, node in calls.items():
        parts = page.split("\n## " if "." in name else "\n### ")
        (entry,) = (part for part in parts if re.search(rf"\n`epweave\.{name}\b", part))
        missing += [
            (name, each) for each in _arguments(node) if not re.search(rf"\b{each}\b", entry)
        ]
    assert missing == []


def test_the_diff_in_the_readme(shell, tmp_path):
    lines = blocks("README.md", "diff")[0].splitlines(keepends=True)
    (tmp_path / "model.py").write_text("".join(line[1:] for line in lines if line[0] != "+"))
    shell("epweave rewrite model.py")
    shown = "".join(line[1:] for line in lines)
    assert (tmp_path / "model.py").read_text() == shown


def test_the_guide_to_your_own_model(shell, tmp_path):
    page = "docs/guides/your-model.md"
    for name, source in zip(["model.py", "train.py"], blocks(page, "python"), strict=True):
        (tmp_path / name).write_text(source)
    rewriting, *others = blocks(page, "sh")
    assert "+    ep_enable = False" in shell(rewriting, "-c")  # A preview exits with 1.
    assert "computes what the original does" in shell("\n".join(others))
    load = "import model, torch; print(model.SparseBlock().load_state_dict(torch.load('model.pt')))"
    assert "All keys matched" in shell(f'python -c "{load}"')


def test_the_commands_and_their_settings(shell, tmp_path):
    source, model = blocks("docs/guides/your-model.md", "python")[0], tmp_path / "models/model.py"
    model.parent.mkdir()
    model.write_text(source)
    shell(example("README.md", "sh", "--diff"), "-c")
    assert "ep_enable" in model.read_text()
    shell("epweave revert models/")
    assert model.read_text() == source

    explain, preview, check, revert = example("docs/commands.md", "sh", "ep.patch").splitlines()
    assert "batched" in shell(explain)
    apply = f"{preview}\ngit apply ep.patch && {check}"
    shell(apply, "-c")
    assert "ep_enable" in model.read_text()
    shell(revert)
    assert model.read_text() == source
    shell(apply, "-c")

    (tmp_path / "tools/epweave-rules").mkdir(parents=True)
    (tmp_path / "tools/epweave-rules/bank.toml").write_text(blocks("docs/rules.md", "toml")[0])
    (tmp_path / "models/legacy_one.py").write_text(source)
    (settings,) = blocks("docs/settings.md", "toml")
    (tmp_path / "pyproject.toml").write_text(settings)
    shell(check)
    (tmp_path / "bank.py").write_text(source.replace("self.experts", "self.bank"))
    assert shell("epweave explain bank.py").endswith("by rule bank\n")
    (tmp_path / "pyproject.toml").write_text(settings.replace("exclude", "exlude"))
    assert example("docs/commands.md", "text", "EP020") in shell("! epweave rewrite 2>&1")


def test_what_explain_prints(shell, tmp_path):
    (tmp_path / "model.py").write_text(blocks("docs/guides/your-model.md", "python")[0])
    command, shown = example("docs/rewriting.md", "console", "explain").split("\n", 1)
    assert shell(command.removeprefix("$ ")) == shown
    report = shell("epweave explain --output-format json model.py")
    assert json.loads(report) == json.loads(example("docs/commands.md", "json", "files"))


@pytest.mark.parametrize(
    ("way", "old", "new"),
    [
        ("stepwise", "out[rows] +=", "x[rows] ="),
        ("gathered", "return out", "return out + fused_moe(self.experts, x)"),
    ],
)
def test_what_a_block_that_is_not_batched_becomes(shell, tmp_path, way, old, new):
    source = blocks("docs/guides/your-model.md", "python")[0].replace(old, new)
    if way == "gathered":
        source = re.sub(r" +for i, expert .*\n.*\n.*\n", "", source)
    (tmp_path / "model.py").write_text(source)
    written = shell("epweave rewrite -q model.py && cat model.py")
    assert textwrap.indent(example("docs/rewriting.md", "python", way), " " * 8) in written


def test_a_forward_that_is_bound_to_an_instance(shell, tmp_path):
    lines = example("docs/rewriting.md", "diff", "MethodType").splitlines(keepends=True)
    source = (ROOT / "fixtures/blocks/bound_forward.py").read_text().partition("def build")[0]
    before = "".join(line[1:] for line in lines if line[0] != "+")
    (tmp_path / "model.py").write_text(
        f"from types import MethodType\n{source}def bind(layer):\n{before}"
    )
    written = shell("epweave rewrite -q model.py && cat model.py")
    assert written.endswith("".join(line[1:] for line in lines))


def test_a_declared_attribute(shell, tmp_path):
    source = "class OddName(nn.Module):\n    def forward(self, x):\n        return self.bank(x)\n"
    (tmp_path / "model.py").write_text(source)
    assert "self.bank" not in shell("epweave explain model.py")
    (tmp_path / "pyproject.toml").write_text(example("docs/boundaries.md", "toml", "OddName"))
    assert "self.bank" in shell("epweave explain model.py")


def test_records(shell, tmp_path):
    source = blocks("docs/guides/your-model.md", "python")[0]
    (tmp_path / "my_model.py").write_text(f"{source}build = SparseBlock\n")
    shell(example("docs/boundaries.md", "sh", "records.json"))
    assert "ep_enable" in (tmp_path / "my_model.py").read_text()


def test_the_hook_of_the_guide(shell, tmp_path):
    page = "docs/guides/your-model.md"
    (tmp_path / "model.py").write_text(blocks(page, "python")[0])
    (tmp_path / ".pre-commit-config.yaml").write_text(example(page, "yaml", "repos"))
    hook = "PRE_COMMIT_HOME=.git/cache pre-commit run"
    assert "Rewrote model.py" in shell(f"git init -q && git add . && ! {hook}")
    assert "Passed" in shell(f"git add -u && {hook}")


def _unspaced(code):
    return "".join(code.split()).replace(",)", ")")


@pytest.mark.parametrize(("before", "after"), [("expert(x", "begin"), ("self.act(", "run_expert")])
def test_what_a_loop_becomes(shell, tmp_path, before, after):
    source = blocks("docs/guides/your-model.md", "python")[0]
    if after == "run_expert":
        lists = re.search(r" +self.experts = .*\n", source)[0]
        made = lists.replace("self.experts", "self.up") + lists.replace("self.experts", "self.down")
        source = source.replace(lists, made).replace(
            ", expert in enumerate(self.experts)", " in range(8)"
        )
        body = textwrap.indent(example("docs/rewriting.md", "python", before), " " * 12)
        source = re.sub(r" +out\[rows\] .*\n", body, source)
    else:
        assert textwrap.indent(example("docs/rewriting.md", "python", before), " " * 8) in source
    (tmp_path / "model.py").write_text(source)
    written = _unspaced(shell("epweave rewrite -q model.py && cat model.py"))
    shown = example("docs/rewriting.md", "python", after).replace("...", "").splitlines()
    assert [line for line in shown if _unspaced(line) not in written] == []


def test_balancing(shell):
    command, shown = example("docs/internals.md", "console", "balance").split("epweave balance\n")
    assert json.loads(shell(command.removeprefix("$ ") + "epweave balance")) == json.loads(shown)


def test_planning_and_schedules(shell, tmp_path):
    (tmp_path / "deepseek-v3").mkdir()
    (tmp_path / "deepseek-v3/config.json").write_text('{"model_type": "deepseek_v3"}')
    shell(example("docs/planning.md", "sh", "deepseek-v3/"))
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["prediction"]["peak"] < 80 << 30

    (tmp_path / "pyproject.toml").write_text(example("docs/planning.md", "toml", "world_size"))
    sizes = json.loads(shell("epweave plan deepseek-v3 --recompute full --lora-rank 8 --json"))
    assert sizes["parallel_dims"]["tp_size"] == 2
    (tmp_path / "pyproject.toml").unlink()

    summary, one_image, replay = example("docs/schedule.md", "sh", "--verify").splitlines()
    assert "tasks" in shell(summary)
    shell("epweave plan deepseek-v3 --ep 2 -o plan.json")
    shell("\n".join([one_image, one_image.replace("0", "1"), replay]))
    (tmp_path / "graph.toml").write_text(example("docs/schedule.md", "toml", "my-forward"))
    assert "my-forward" in shell("epweave schedule --graph graph.toml --ep 2 --experts 4")
