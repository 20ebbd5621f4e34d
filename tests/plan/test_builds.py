"""`rewrite --plan`, `--report` and `--out`."""

import json
import resource
import shutil
import subprocess
import sys

import pytest


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def planned(model_folder, plan, tmp_path):
    document = plan(model_folder(form="loop"), "--ep", 2)
    (tmp_path / "plan.json").write_text(json.dumps(document))
    return document


def test_a_plan_rewrites_only_its_boundaries(planned, run_epweave, tmp_path):
    assert run_epweave("rewrite", "--plan", "plan.json", "model").returncode == 0
    explained = json.loads(run_epweave("explain", "--output-format", "json", "model").stdout)
    states = {block["class"]: block["state"] for block in explained["files"][0]["blocks"]}
    assert states == {"RoutedBlock": "new", "LoopBlock": "current", "SortedBlock": "new"}


def test_a_boundary_that_no_file_has_is_an_error(planned, refusal, tmp_path):
    (tmp_path / "other.py").write_text("")
    said = refusal("rewrite", "--plan", "plan.json", "other.py", "--report", "report.json")
    assert "error EP530: LoopBlock" in said
    build = json.loads((tmp_path / "report.json").read_text())["builds"][-1]
    assert (build["state"], build["replacements"]["unmatched"]) == ("failed", ["LoopBlock"])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format"], 2, "EP505: this file has format 2, and this epweave reads 1"),
        (["format"], "1", "EP503: `format` must be a whole number"),
        (["kind"], "epweave-loads", "EP503: the document is of kind `epweave-loads`"),
        (["parallel_dims", "ep_size"], 3, "`parallel_dims.ep_size` must divide"),
        (["parallel_dims"], {}, "`parallel_dims` has no `dp_size`"),
        (["boundaries", 0, "form"], "magic", "`boundaries[0].form` must be routed"),
        (["boundaries", 1, "fqn"], "layers.1", "`boundaries[1].fqn` is listed twice"),
        (["boundaries", 0, "experts_by_rank"], [[0]], "lists 1 ranks, but ep_size is 2"),
        (["boundaries", 0, "experts_by_rank"], [[0], [0]], "holds expert 0 twice"),
        (["boundaries", 0, "experts_by_rank"], [[0], [2]], "lacks expert 1"),
    ],
)
def test_malformed_plans(planned, refusal, tmp_path, path, value, message):
    holder = planned
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    (tmp_path / "plan.json").write_text(json.dumps(planned))
    before = contents(tmp_path)
    assert message in refusal("rewrite", "--plan", "plan.json", "model")
    assert contents(tmp_path) == before


def test_the_report_is_that_of_format_1(model_folder, run_epweave, repository, tmp_path):
    folder = model_folder()
    (tmp_path / "epweave.toml").write_text('exclude = ["old.py"]\n[[boundary]]\nclass = "Gone"\n')
    (folder / "old.py").write_text("")
    (folder / "plain.py").write_text("x = 1\n")
    (folder / "broken.py").write_text("self.experts(x\n")
    shutil.copy(folder / "decoder.py", folder / "locked.py")
    (folder / "locked.py").chmod(0o444)

    def builds(*flags):
        done = run_epweave("rewrite", "model", "model/old.py", "--report", "report.json", *flags)
        assert done.returncode == 2
        report = json.loads((tmp_path / "report.json").read_text())
        return report, done.stderr.decode().splitlines()[-1]

    report, summary = builds("--check")
    states = ["failed", "derived", "derived", "skipped", "not_required", "not_required"]
    assert [build["state"] for build in report["builds"]] == states
    assert summary.startswith("2 files would be rewritten, 1 file left unchanged")

    report, summary = builds()
    assert summary == "1 file rewritten, 1 file left unchanged, 1 path excluded, 2 files failed"
    assert report["builds"][2]["failure"]["stage"] == "generation"
    assert report["builds"][2]["plan"] == report["builds"][1]["plan"]
    stored = json.loads((repository / "fixtures/formats/builds-v1.json").read_text())
    for build in (*report["builds"], *stored["builds"]):
        build["plan"] = build["plan"] and list(build["plan"])  # Generated code may improve.
    assert report == stored


def test_a_report_never_replaces_source(model_folder, refusal):
    assert "not overwritten" in refusal("rewrite", "--report", model_folder() / "decoder.py")


@pytest.fixture
def package(model_folder, tmp_path):
    """lib/nets/model.py, which takes its blocks from a sibling and a value from its parent."""
    files = {
        "lib/__init__.py": "",
        "lib/sizes.py": "DEPTH = 3\n",
        "lib/nets/__init__.py": "NAME = 'nets'\n",
        "lib/nets/unused.py": "",
        "lib/nets/parts/__init__.py": "",
        "lib/nets/parts/width.py": "from ..names import TITLE; from ...sizes import DEPTH\n",
        "lib/nets/names.py": "TITLE = 'title'\n",
        "lib/nets/decoder.py": (model_folder() / "decoder.py").read_text(),
        "lib/nets/model.py": (
            '"""from .unused import nothing"""\n'
            "from .. import sizes\nfrom . import NAME\nfrom .parts import (\n    width,\n)\n"
            "def build():\n    from .decoder import Decoder\n"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return ["rewrite", "lib/nets/model.py", "--out", "build/copy"]


def test_the_copy_is_a_package_with_its_siblings(package, run_epweave, tmp_path):
    before = contents(tmp_path / "lib")
    assert run_epweave(*package).returncode == 0
    assert contents(tmp_path / "lib") == before
    copy = contents(tmp_path / "build/copy")
    sources = {"model.py", "decoder.py", "names.py", "parts/__init__.py", "parts/width.py"}
    assert copy.keys() == sources | {"__init__.py", "model.diff", "build.json"}
    assert b"ep_enable" in copy["decoder.py"]
    assert json.loads(copy["build.json"])["builds"][0]["state"] == "generated"
    code = "from build.copy import *; print(NAME, sizes.DEPTH, width.TITLE, width.__name__)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert printed == b"nets 3 title build.copy.parts.width\n"

    nets = tmp_path / "lib/nets"
    subprocess.run(["git", "init", "-q"], cwd=nets, check=True)
    subprocess.run(["git", "apply"], input=copy["model.diff"], cwd=nets, check=True)
    assert all((nets / name).read_bytes() == copy[name] for name in sources)


def test_the_copy_is_reused_until_source_or_plan_change(package, planned, run_epweave, tmp_path):
    def identity():
        return (tmp_path / "build/copy").stat().st_ino

    assert run_epweave(*package, "--check").returncode == 1
    assert not (tmp_path / "build").exists()
    run_epweave(*package)
    first = identity()
    (tmp_path / "build/copy/__pycache__").mkdir()
    (tmp_path / "build/copy/__pycache__/model.pyc").write_text("")
    assert run_epweave(*package, "--check").returncode == 0
    assert b"1 file left unchanged" in run_epweave(*package).stderr
    assert identity() == first

    assert run_epweave(*package, "--check", "--plan", "plan.json").returncode == 1
    (tmp_path / "lib/nets/parts/width.py").write_text("")
    assert run_epweave(*package, "--check").returncode == 1
    assert run_epweave(*package).returncode == 0
    assert identity() != first
    assert not (tmp_path / "build/copy/names.py").exists()
    assert [path.name for path in (tmp_path / "build").iterdir()] == ["copy"]


def test_only_what_epweave_wrote_is_replaced(package, run_epweave, refusal, tmp_path):
    assert "error EP540" in refusal(*package[:-1], "lib")
    run_epweave(*package)
    copy = tmp_path / "build/copy"
    assert "error EP541" in refusal("rewrite", copy / "model.py", "--out", copy)
    (copy / "notes.txt").write_text("mine")
    assert "holds `notes.txt`, which epweave did not write" in refusal(*package, "--force")
    (copy / "notes.txt").unlink()

    (copy / "names.py").write_text("mine")
    assert run_epweave(*package, "--check").returncode == 1
    assert "names.py` was edited" in refusal(*package)
    assert (copy / "names.py").read_text() == "mine"
    assert run_epweave(*package, "--force").returncode == 0
    assert run_epweave(*package, "--check").returncode == 0


def test_a_failed_write_leaves_the_old_copy(package, run_epweave, tmp_path):
    run_epweave(*package)
    before = contents(tmp_path / "build")
    (tmp_path / "lib/nets/names.py").write_text("TITLE = 2\n")
    done = run_epweave(
        *package, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    )
    assert done.returncode == 2
    assert b"error EP541" in done.stderr
    assert contents(tmp_path / "build") == before


def test_siblings_lie_beside_a_link_and_may_be_named_bare(run_epweave, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name, text in {
        "model": "import os\nimport sizes\nfrom names import A\nfrom .config import B\n",
        "sizes": "C = 3\n",
        "names": "A = 1\n",
        "config": "B = 2\n",
    }.items():
        (tmp_path / f"{name}.blob").write_text(text)
        (tmp_path / f"snapshot/{name}.py").symlink_to(f"../{name}.blob")
    assert run_epweave("rewrite", "snapshot/model.py", "--out", "net").returncode == 0
    code = "import net; print(net.A, net.B, net.sizes.C)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"1 2 3\n"
