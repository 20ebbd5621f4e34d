"""What cannot be done safely is refused, at the right place and with the right code."""

import re
import resource
import subprocess

import pytest


def check_findings(project, source, *options):
    """They are on the lines, and have the codes, that the source's comments give."""
    project.write(source)
    expected = [
        (number, match[1])
        for number, line in enumerate(source.splitlines(), 1)
        if (match := re.search(r"# (EP\d+)$", line))
    ]
    findings = project.explain(*options)["findings"]
    assert [(finding["line"], finding["code"]) for finding in findings] == expected
    assert all(finding["class"] and finding["cause"] and finding["remedy"] for finding in findings)
    project.fails(expected[0][1], "rewrite", "--strict")
    return findings


def test_each_unsafe_block_is_refused_where_it_goes_wrong(project, repository):
    source = (repository / "fixtures/refused/unsafe_blocks.py").read_text()
    check_findings(project, source)
    project.ok("rewrite")
    assert project.read() == source


def test_each_obstacle_to_batching_is_named_where_it_stands(project, repository):
    source = (repository / "fixtures/stepwise/obstacles.py").read_text()
    assert all("stepwise" in finding["cause"] for finding in check_findings(project, source))
    assert b"warning EP202" in project.ok("rewrite").stderr
    assert set(project.states()) == {"current"}
    assert b"self.experts, stepwise," in project.ok("explain").stdout
    project.ok("revert")
    assert project.read() == source


def test_what_cannot_be_dispatched_is_gathered_without_a_warning(project, repository):
    source = (repository / "fixtures/gathered/obstacles.py").read_text()
    check_findings(project, source, "--strict")
    assert project.ok("rewrite", "--quiet").stderr == b""
    assert project.read().count("self._ep_boundary.gathered(") == source.count("# EP")
    assert set(project.states()) == {"current"}
    assert b"gathered, since `self.experts.run`" in project.ok("explain").stdout
    project.ok("revert")
    assert project.read() == source


def test_a_refusal_does_not_stop_the_other_blocks(project, blocks):
    unsafe = "class Unsafe:\n    def forward(self, x):\n        yield self.experts(x, x, x)\n"
    project.write(blocks["guarded_loop.py"] + unsafe)
    project.ok("rewrite")
    assert project.states() == ["current", "refused"]


def test_asking_for_the_type_of_the_experts_is_safe(project):
    project.rewrite(in_forward(["if isinstance(self.experts, Fused):", "    x = x.half()"]))
    assert project.states() == ["current"]


def test_generated_code_does_not_draw_attention_to_a_subclass(project):
    parent = "class A:\n    def forward(self, x):\n        return [e(x) for e in self.experts]\n"
    project.rewrite(parent + "class B(A):\n    never~parsed\n")
    project.ok("rewrite", "--check")


def test_a_container_may_loop_over_its_children(project):
    body = "def forward(self, x):\n        return [expert(x) for expert in self.children()]\n"
    project.rewrite(f"class MoE(nn.ModuleList):\n    {body}")


def test_a_split_function_cannot_bind_a_forward(project):
    project.write(
        "def routed(self, x):\n"
        "    self.inner.forward = MethodType(routed, self.inner)\n"
        "    return self.experts(x, x, x)\n"
    )
    project.fails("EP209", "rewrite", "--strict")


def test_other_code_is_passed_over_in_silence(project, repository):
    project.write((repository / "fixtures/not_moe.py").read_text())
    assert project.ok("rewrite", "--strict", "--check", "--quiet").stderr == b""


def test_every_code_is_documented(repository):
    def codes(*patterns):
        files = [path for pattern in patterns for path in repository.glob(pattern)]
        return {
            code for path in files for code in re.findall(r'["|] ?(EP\d{3})\b', path.read_text())
        }

    assert codes("src/**/*.h", "src/**/*.cpp") == codes("docs/codes.md")


BROKEN = {
    "dedent to no level": ("        return out", "       return out", "EP102"),
    "stray indent": ("        out = torch", "          out = torch", "EP102"),
    "missing body": ("                continue\n", "", "EP102"),
    "tab against spaces": ("        return out", "\treturn out", "EP102"),
    "conflict": (
        "        return out",
        "<<<<<<< HEAD\n        return out\n=======\n>>>>>>> b",
        "EP103",
    ),
    "conflict in brackets": ("topk(TOP)", "topk(\n<<<<<<< HEAD\nTOP)", "EP103"),
    "missing colon": ("def mlp(out=WIDTH):", "def mlp(out=WIDTH)", "EP101"),
    "double operator outside the block": ("TOP = 8", "TOP = = 8", "EP101"),
    "python 2": ("import torch\n", "print 'hello'\n", "EP101"),
    "stray bracket": ("zeros_like(x)", "zeros_like(x))", "EP101"),
    "open string": ("zeros_like(x)", "zeros_like('x)", "EP101"),
    "bad statement in the block": ("for i in range", "for in range", "EP101"),
    "cut in a bracket": ("None]\n        return out\n", "", "EP105"),
    "cut in a string": ("        return out\n", '        """Returns', "EP105"),
    "cut after a colon": ("        return out\n", "        if x:\n", "EP105"),
    "NUL": ("import torch\n", "import torch\0\n", "EP104"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_python_is_a_located_error(project, blocks, fault):
    old, new, code = BROKEN[fault]
    source = blocks["guarded_loop.py"].replace(old, new)
    with pytest.raises((SyntaxError, ValueError)) as raised:
        compile(source, "model.py", "exec")
    project.write(source)
    line = int(re.search(r"model\.py:(\d+):\d+: error", project.fails(code, "rewrite"))[1])
    assert abs(line - (getattr(raised.value, "lineno", None) or line)) <= 1


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        ("utf-16", "UTF-16"),
        ("utf-16-be", "UTF-16"),
        ("utf-32", "UTF-32"),
        ("latin-1", "not valid UTF-8"),
    ],
)
def test_a_file_python_cannot_decode(project, blocks, encoding, cause):
    project.write(("# größe\n" + blocks["guarded_loop.py"]).encode(encoding))
    assert cause in project.fails("EP104", "rewrite")


def in_forward(statements):
    body = "".join(f"        {line}\n" for line in statements)
    return f"class Block:\n    def forward(self, x):\n{body}        return self.experts(x, x, x)\n"


def chain_of_methods(count):
    links = (f"        return self.h{i}(x)\n    def h{i}(self, x):\n" for i in range(count))
    return in_forward([]).replace("        return ", "".join(links) + "        return ")


TOO_LARGE = {
    "class": lambda: in_forward(["x = [" + "1," * 5_000_000 + "]"]),
    "statement": lambda: in_forward(["x = [" + "1," * 40_000 + "]"]),
    "classes together": lambda: in_forward(["print(1)"] * 20_000) * 20,
    "blocks": lambda: in_forward(
        [" " * depth + "if x:" for depth in range(600)] + [" " * 600 + "'s'"]
    ),
    "brackets": lambda: in_forward(["x = " + "(" * 100_000 + ")" * 100_000]),
    "f-strings": lambda: in_forward(["x = " + 'f"{' * 100_000]),
    "operators": lambda: in_forward(["x = x" + "+x" * 30_000]),
    "assignments": lambda: in_forward(["x = x.t()"] * 5000),
    "methods": lambda: chain_of_methods(2000),
}


def run_capped(project, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    command = [project.binary, *arguments]
    return subprocess.run(
        command, cwd=project.folder, capture_output=True, preexec_fn=cap, timeout=60, check=False
    )


@pytest.mark.parametrize("what", TOO_LARGE)
def test_past_a_limit_is_refused_within_2_gb(project, what):
    project.write(TOO_LARGE[what]())
    result = run_capped(project, "rewrite", "--strict")
    assert (result.returncode, b"EP106" in result.stderr) == (2, True), result.stderr[:500]


@pytest.mark.parametrize("line", ["x", "def f():0", "#", "f(*a,*a,*a,*a)", "'''\n'''"])
def test_a_file_of_countless_small_parts_is_refused_within_2_gb(project, line):
    project.write(in_forward([]) + f"{line}\n" * ((63 << 20) // (len(line) + 1)))
    result = run_capped(project, "rewrite")
    assert (result.returncode, b"more than 1000000" in result.stderr) == (2, True), result.stderr


def test_a_long_chain_of_methods_is_followed(project):
    project.write(chain_of_methods(990))
    assert run_capped(project, "rewrite", "--check").returncode == 1


def test_size_outside_the_block_does_not_matter(project):
    project.write(f"DATA = [{'1,' * 5_000_000}]\n" + in_forward(["# a comment"] * 8000))
    assert run_capped(project, "rewrite").returncode == 0
    assert project.states() == ["current"]
