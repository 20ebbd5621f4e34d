"""A new model family costs a rule, and a bad rule says what is wrong with it."""

import re
import shutil

import pytest


def use_rule(project, text):
    (project.folder / "my-rules").mkdir()
    (project.folder / "my-rules/bank.toml").write_text(text)
    (project.folder / "epweave.toml").write_text('rules = ["my-rules"]\n')


@pytest.fixture
def rule(repository):
    return (repository / "fixtures/formats/rule-v1.toml").read_text()


@pytest.fixture
def unknown_family(project, blocks):
    source = blocks["guarded_loop.py"].replace("self.experts", "self.bank")
    project.write(
        source.replace("self.gate(x).softmax(-1).topk(TOP)", "choose(x)").replace("gate", "own")
    )


def test_a_rule_finds_what_the_built_in_ones_miss(project, rule, unknown_family):
    project.ok("rewrite", "--check")
    use_rule(project, rule)
    (region,) = project.explain()["blocks"][0]["regions"]
    assert (region["rule"], region["kind"], region["experts"]) == ("bank", "loop", "bank")


@pytest.mark.parametrize(
    "query", ["(attribute) @experts", "(_ (attribute object: (identifier)) @experts)"]
)
@pytest.mark.parametrize(
    ("words", "found"),
    [
        (["modulelist"], True),
        (["ParameterList"], False),
        ([["ModuleList"], ["absent", "choose"]], True),
        ([["ModuleList"], ["absent"]], False),
    ],
)
def test_a_rule_can_ask_for_more_words(project, rule, unknown_family, query, words, found):
    rule = rule.replace("(attribute) @experts", query)
    use_rule(project, rule.replace("prefilter", f"with_words = {words}\nprefilter"))
    assert project.run("rewrite", "--check").returncode == found


def test_the_manual_shows_that_rule(repository, rule):
    assert rule in re.findall(
        r"```toml\n(.*?)```", (repository / "docs/rules.md").read_text(), re.DOTALL
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2", "newer epweave"),
        ("format = 1", "format = ", "bank.toml:"),
        ('kind = "loop"', 'kind = "lop"', "routed, sorted"),
        ("prefilter", "pre_filter", "unknown key `pre_filter`"),
        ("(attribute)", "(atribute)", "atribute"),
        ("@experts", "@expert", "@experts"),
        ("(attribute) @experts", '((attribute) @experts (#eq? @experts "a"))', "[[when]]"),
        ("constructor =", "constructer =", "constructer"),
        ("'ModuleList'", "'ModuleList('", "missing )"),
    ],
)
def test_a_bad_rule_is_an_error(project, rule, unknown_family, old, new, cause):
    assert old in rule
    use_rule(project, rule.replace(old, new))
    assert cause in project.fails("bank.toml", "rewrite")


def test_the_built_in_rules_pass_the_same_checks(project, repository, blocks):
    shutil.copytree(repository / "rules/regions", project.folder / "my-rules")
    (project.folder / "epweave.toml").write_text('rules = ["my-rules"]\n')
    project.write(blocks["guarded_loop.py"])
    assert project.ok("explain").stdout
