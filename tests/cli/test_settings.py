"""Finding settings, `exclude`, `rules`, and what a mistake is told."""

import pytest
from cli_support import BLOCK, pending, reported_files, write_files

TREE = ["m.py", "pkg/m.py", "pkg/old_m.py", "pkg/vendor/m.py", "vendor/deep/m.py"]


@pytest.mark.parametrize(
    ("patterns", "excluded"),
    [
        (["vendor"], ["pkg/vendor/m.py", "vendor/deep/m.py"]),
        (["vendor/"], ["pkg/vendor/m.py", "vendor/deep/m.py"]),
        (["./vendor"], ["vendor/deep/m.py"]),
        (["ROOT/vendor"], ["vendor/deep/m.py"]),
        (["vendor/*"], ["vendor/deep/m.py"]),
        (["pkg/**"], ["pkg/m.py", "pkg/old_m.py", "pkg/vendor/m.py"]),
        (["pkg/*.py"], ["pkg/m.py", "pkg/old_m.py"]),
        (["**/old_*.py", "/m.py"], ["m.py", "pkg/old_m.py"]),
        (["*.py", "!old_*"], [name for name in TREE if "old" not in name]),
        (["."], TREE),
    ],
)
def test_exclude_holds_however_a_file_is_reached(run_epweave, tmp_path, patterns, excluded):
    write_files(tmp_path, TREE)
    settings = f"[tool.epweave]\nexclude = {patterns}".replace("ROOT", str(tmp_path))
    write_files(tmp_path, {"pyproject.toml": settings})
    kept = [name for name in TREE if name not in excluded]
    assert pending(run_epweave("rewrite", "--check")) == kept
    assert pending(run_epweave("rewrite", "--check", *TREE)) == kept
    assert pending(run_epweave("rewrite", "--check", "m.py", "pkg", "vendor/deep")) == kept
    from_below = run_epweave("rewrite", "--check", "..", cwd=tmp_path / "pkg")
    assert pending(from_below) == [f"../{name}" for name in kept]
    assert pending(run_epweave("rewrite", "--check", "--ignore-exclude")) == TREE


def test_an_excluded_file_given_by_name_is_untouched(run_epweave, tmp_path):
    write_files(tmp_path, {"epweave.toml": "exclude = ['m.py']", "m.py": BLOCK})
    result = run_epweave("rewrite", tmp_path / "m.py")
    assert (result.returncode, result.stderr) == (0, b"1 path excluded\n")
    assert (tmp_path / "m.py").read_bytes() == BLOCK
    explained = run_epweave("explain", "--output-format=json", "--ignore-exclude", "m.py")
    assert reported_files(explained)["m.py"]["blocks"][0]["state"] == "new"


def test_a_link_is_no_way_around_exclude(run_epweave, tmp_path):
    write_files(tmp_path, ["repo/vendor/m.py", "outside/old.py", "outside/m.py"])
    repo = tmp_path / "repo"
    write_files(repo, {"epweave.toml": "exclude = ['vendor', 'linked/old.py']"})
    (repo / "alias.py").symlink_to("vendor/m.py")
    (repo / "linked").symlink_to("../outside")
    for paths in (["alias.py", "linked/old.py", "linked/m.py"], [".", "linked"]):
        assert pending(run_epweave("rewrite", "--check", *paths, cwd=repo)) == ["linked/m.py"]


def test_the_nearest_settings_govern(run_epweave, tmp_path):
    folders = ["own", "both", "unrelated", "vendor"]
    write_files(tmp_path, [f"{folder}/{name}" for folder in folders for name in ("a.py", "b.py")])
    settings = {
        "pyproject.toml": "[tool.epweave]\nexclude = ['a.py', 'vendor']",
        "own/pyproject.toml": "[tool.epweave]",
        "both/epweave.toml": "exclude = ['b.py']",
        "both/pyproject.toml": "[tool.epweave]\nexclude = ['a.py']",
        "unrelated/pyproject.toml": "[tool.other]\nnot even TOML",
        "vendor/epweave.toml": "mistake = 1",
    }
    write_files(tmp_path, settings)
    kept = ["both/a.py", "own/a.py", "own/b.py", "unrelated/b.py"]
    assert pending(run_epweave("rewrite", "--check")) == kept
    named = [path.relative_to(tmp_path) for path in tmp_path.glob("*/*.py")]
    assert pending(run_epweave("rewrite", "--check", *named)) == kept


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf[tool.epweave]\r\nexclude = [\r\n  'm.py', # why\r\n]",
        b"[tool]\nepweave = { exclude = ['m.py'] }",
        b'[tool."epweave"]\n\t"exclude"=["m.py"]',
    ],
)
def test_settings_may_be_spelled_in_any_way_that_toml_allows(run_epweave, tmp_path, text):
    write_files(tmp_path, {"pyproject.toml": text, "m.py": BLOCK, "n.py": BLOCK})
    assert pending(run_epweave("rewrite", "--check")) == ["n.py"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("epweave.toml", "\nexlcude = []", "2:1: error EP020: unknown key `exlcude`; did you mean"),
        ("pyproject.toml", "[tool.epweave]\nrule = []", "did you mean `rules`?"),
        ("epweave.toml", "zzz = 1", "expected one of `"),
        ("epweave.toml", "exclude = 'a'", "1:11: error EP020: `exclude` must be a list of strings"),
        ("epweave.toml", "exclude = ['a', 1]", "1:17: error EP020: `exclude` must be a list"),
        ("epweave.toml", "exclude = [", "not valid TOML"),
        ("epweave.toml", "[tool.epweave]", "under no header"),
        ("pyproject.toml", "[epweave]", "did you mean `tool.epweave`?"),
        ("pyproject.toml", "[tool.weave]\n[tool.epwaeve]", "2:1: error EP020: unknown table"),
        ("pyproject.toml", "[[tool.epweave]]", "`epweave` must be a table"),
        ("pyproject.toml", "[tool.epweave]".encode("utf-16"), "UTF-16"),
        ("epweave.toml", "exclude = ['a\\b']", "separate folders with `/`"),
        ("epweave.toml", "exclude = ['{a,b}.py']", "one pattern for each"),
        ("epweave.toml", "exclude = ['../a']", "leaves the folder"),
        ("epweave.toml", "exclude = ['']", "is empty"),
        ("epweave.toml", "rules = ['gone']", "1:10: error EP021: bad/gone/: cannot list"),
        ("epweave.toml", "rules = ['deep']", "holds no .toml file"),
    ],
)
def test_a_mistake_is_reported_once_and_stops_only_its_own_files(
    run_epweave, tmp_path, name, text, message
):
    write_files(tmp_path, {f"bad/{name}": text})
    write_files(tmp_path, ["bad/a.py", "bad/deep/b.py", "good/c.py"])
    result = run_epweave("rewrite", ".", "bad/a.py")
    assert (result.returncode, result.stdout) == (2, b"Rewrote good/c.py\n")
    assert result.stderr.decode().startswith(f"bad/{name}:")
    assert result.stderr.decode().count(message) == 1


def test_rule_folders_are_tried_before_the_built_in_rules(run_epweave, repository, tmp_path):
    write_files(tmp_path, {"epweave.toml": "rules = ['ours']", "pkg/m.py": BLOCK})
    rule = (repository / "rules/regions/routed-call.toml").read_text()
    write_files(tmp_path, {"ours/house-rule.toml": rule, "ours/README.md": "not a rule"})
    result = run_epweave("explain", "--output-format=json", "m.py", cwd=tmp_path / "pkg")
    assert reported_files(result)["m.py"]["blocks"][0]["regions"][0]["rule"] == "house-rule"

    write_files(tmp_path, {"ours/broken.toml": "kind = ["})
    result = run_epweave("rewrite")
    assert result.returncode == 2
    assert b"EP021: ours/broken.toml" in result.stderr
    assert (tmp_path / "pkg/m.py").read_bytes() == BLOCK
