"""Past a limit, settings, rules, graphs and records get a file, a code and a remedy."""

import resource

import pytest
from cli_support import write_files

HOSTILE_TOML = {
    "dotted key": ".".join("a" * 200_000) + " = 1",
    "dotted header": "[" + ".".join("a" * 200_000) + "]",
    "quoted parts": 'x = """ \' """""\n' + " . ".join(['"=,#"', "'\\'"] * 30_000) + " = 1",
    "inline key": "x = {" + ".".join("a" * 200_000) + " = 1}",
    "nested lists": "x = " + "[" * 200_000,
    "nested tables": "x = " + ("{" + ".".join("a" * 30) + " = ") * 500,
    "many tables": "".join(f"[t{i}.a]\n" for i in range(80_000)),
    "no key in a header": "[#x]",
    "no key in a list's header": "[[= 1]]",
    "an accent outside a string": "é = 1",
    "large": "# " + "x" * 50_000_000,
}
RULE = 'format = 1\nkind = "routed"\nwords = ["x"]\nprefilter = "x"\nquery = """{} @experts"""\n'
HOSTILE_QUERIES = {
    "nested": "(" * 50_000 + "call" + ")" * 50_000,
    "alternatives": "[" * 50_000 + "(call)" + "]" * 50_000,
    "fields": "(call " + "function: " * 50_000 + "(_))",
    "repeats": "(block " + "(_)* " * 700 + ")",
    "an empty string": '(call "" (_))',
    "nested wildcards": "(call " + "(_ " * 5000 + ")" * 5001,
}


@pytest.fixture
def refusal(run_epweave):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    def run(*words):
        result = run_epweave(*words, preexec_fn=limit)
        assert result.returncode == 2, result.stderr
        assert b"\n  help: " in result.stderr
        assert len(result.stderr) < 2000
        return result.stderr.decode()

    return run


@pytest.mark.parametrize("kind", HOSTILE_TOML)
def test_toml(refusal, tmp_path, kind):
    text = HOSTILE_TOML[kind]
    write_files(tmp_path, ["own/m.py", "shared/m.py", "ruled/m.py"])
    write_files(
        tmp_path,
        {
            "own/epweave.toml": text,
            "shared/pyproject.toml": text + "\n[tool.epweave]\n",
            "ruled/epweave.toml": 'rules = ["rules"]',
            "ruled/rules/rule.toml": text,
            "graph.toml": text,
        },
    )
    for words, path, code in (
        (["rewrite", "own"], "own/epweave.toml", "EP020"),
        (["rewrite", "shared"], "shared/pyproject.toml", "EP020"),
        (["rewrite", "ruled"], "rules/rule.toml", "EP021"),
        (["schedule", "--graph=graph.toml", "--ep=2", "--experts=4"], "graph.toml", "EP601"),
    ):
        message = refusal(*words)
        assert (path in message, code in message) == (True, True), message


@pytest.mark.parametrize("kind", HOSTILE_QUERIES)
def test_queries(refusal, tmp_path, kind):
    rule = RULE.format(HOSTILE_QUERIES[kind])
    write_files(tmp_path, {"epweave.toml": 'rules = ["rules"]', "rules/r.toml": rule, "m.py": ""})
    assert "EP021: rules/r.toml" in refusal("rewrite")


def test_a_query_that_matches_in_countless_ways(refusal, tmp_path):
    rule = RULE.format("(block " + "(_) @any " * 12 + ")")
    source = "class A:\n    def forward(self, x):\n" + "        x = self.f(x)\n" * 60
    write_files(tmp_path, {"epweave.toml": 'rules = ["r"]', "r/r.toml": rule, "m.py": source})
    assert "EP106" in refusal("rewrite")


RECORDS = '{"format": 1, "kind": "epweave-records", "blocks": %s, "parameters": {}}'
BAD_RECORDS = {
    "empty": ("", "not JSON"),
    "cut short": (RECORDS[:30], "not JSON"),
    "a plan": ('{"format": 1, "kind": "epweave-plan"}', "is of kind"),
    "a wrong type": (RECORDS % '[{"name": 3}]', "`blocks[0].name` must be a string"),
    "nested": (RECORDS % ("[" * 200_000), "deep"),
    "large": (RECORDS % f"[{'[],' * 16_000_000}[]]", "values"),
}


@pytest.mark.parametrize("kind", BAD_RECORDS)
def test_records(refusal, tmp_path, kind):
    text, cause = BAD_RECORDS[kind]
    write_files(tmp_path, {"records.json": text})
    message = refusal("rewrite", "--records=records.json")
    assert message.startswith("records.json:")
    assert ("EP406" in message, cause in message) == (True, True), message


def test_an_accent_after_a_continued_line_is_kept(run_epweave, tmp_path):
    write_files(tmp_path, ["m.py", "é.py"])
    write_files(tmp_path, {"epweave.toml": 'exclude = ["""\\\n é.py"""]'})
    assert run_epweave("rewrite", "--check").stdout == b"Would rewrite m.py\n"


def test_dots_in_strings_numbers_and_comments_are_no_keys(run_epweave, tmp_path):
    dots = "a." * 100
    text = f"# {dots}\n[tool.other]\nx = [{'1.5, ' * 100}]\ny = '''\n{dots}'''\n"
    write_files(tmp_path, {"pyproject.toml": f'{text}[tool.epweave]\nexclude = ["\\"{dots}"]\n'})
    write_files(tmp_path, ["m.py"])
    assert run_epweave("rewrite").returncode == 0
