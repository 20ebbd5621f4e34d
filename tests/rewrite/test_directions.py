"""Rewriting by what settings and records say, and functions that are bound to instances."""

import json
import shutil

import pytest


@pytest.fixture
def declared(project, repository):
    shutil.copy(repository / "fixtures/declared/declared_blocks.py", project.path)
    shutil.copy(repository / "fixtures/declared/epweave.toml", project.folder)
    return project


def settings(project, text):
    (project.folder / "epweave.toml").write_text(text)


def record(name, cls, *, function=None, compute=None, experts=("bank",), file="model.py"):
    bound = "instance" if function and "." not in function else "class"
    forward = {"function": function or f"{cls}.forward", "source_file": file, "bound": bound}
    return {
        "name": name,
        "class": cls,
        "source_file": file,
        "forward": forward,
        "experts": list(experts),
        "expert_count": 4,
        "local_compute_fn": compute,
        "parameters": {},
    }


def records(project, *blocks, version=1):
    document = {"format": version, "kind": "epweave-records", "blocks": blocks, "parameters": {}}
    (project.folder / "records.json").write_text(json.dumps(document))
    return ["rewrite", "--records", "records.json"]


def patches(project, command):
    report = json.loads(project.ok(*command, "--output-format", "json").stdout)
    return [
        (patch["module"], patch["class"], patch["kind"], patch["source_form"])
        for file in report["files"]
        for block in file["blocks"]
        for patch in block["patches"]
        if patch["skip_source_lowering"]
    ]


def test_each_form_is_reported_and_can_be_undone(declared):
    declared.check_invariants({"model.py": declared.path.read_bytes()})
    assert patches(declared, ["rewrite"]) == [
        ("*", "Indexed", "region", "method"),
        ("*", "Centre", "generic", "method"),
        ("*", "OddName", "loop", "method"),
    ]
    assert (
        "return self._ep_boundary.declared(self._forward_impl, x, scale=scale)" in declared.read()
    )


def test_a_block_stays_current_without_its_settings(declared):
    declared.ok("rewrite")
    (declared.folder / "epweave.toml").unlink()
    assert declared.states() == ["current"] * 3


def test_a_changed_contract_is_written_anew(declared):
    declared.ok("rewrite")
    settings(
        declared, '[[boundary]]\nclass = "Centre"\nin_src = { cp = "S(1)" }\nin_dst = { cp = "R" }'
    )
    assert declared.states() == ["current", "stale", "current"]
    declared.ok("rewrite")
    assert '_ep_declared = (("*", "", "cp=S(1)", "cp=R", "", ""),)' in declared.read()


@pytest.mark.parametrize(
    ("entry", "code", "cause"),
    [
        ('class = "Centre"', "EP402", "no call of experts"),
        ('class = "Table"\nin_src = "R"', "EP403", "no `forward`"),
        (
            'class = "Centre"\nin_src = "R"\n[[boundary]]\nclass = "Centre"\nin_src = "S(0)"',
            "EP401",
            "in_src",
        ),
        ('class = "Centre"\nmatch = "*"', "EP020", "either `class` or `match`"),
        ('clas = "Centre"', "EP020", "did you mean `class`"),
        ('class = "Centre"\nin_src = "Shard(0)"', "EP020", "S(1)"),
        ('class = "Centre"\nin_dst = "R"', "EP020", "needs `in_src`"),
        ('class = "Centre"\nout_src = "R"\nout_dst = "P(sum)"', "EP020", "partial sum"),
        ('class = "Centre"\nlocal_compute_fn = "a.b"', "EP020", "module:function"),
    ],
)
def test_a_declaration_that_cannot_hold(declared, entry, code, cause):
    settings(declared, f"[[boundary]]\n{entry}\n")
    assert cause in declared.fails(code, "rewrite")


def test_declarations_that_match_nothing_are_reported(declared):
    settings(declared, '[[boundary]]\nclass = "Absent"\n[[boundary]]\nmatch = "layers.*"\n')
    first, second = (
        line for line in declared.ok("rewrite").stderr.decode().splitlines() if "EP405" in line
    )
    assert first.startswith("epweave.toml:1:1") and "Absent" in first
    assert second.startswith("epweave.toml:3:1") and "--records" in second


def test_instances_share_one_wrapper_and_keep_their_own_placements(declared):
    settings(
        declared,
        '[[boundary]]\nmatch = "a.*"\nin_src = "R"\n[[boundary]]\nmatch = "b"\nin_src = "S(0)"\n',
    )
    command = records(declared, *(record(name, "Centre", experts=()) for name in ("a.0", "b", "c")))
    assert [patch[0] for patch in patches(declared, command)] == ["a.0", "b"]
    assert declared.read().count("def _forward_impl") == 1
    assert '("a.0", "", "ep=R", "ep=R", "", ""),' in declared.read()
    assert '("b", "", "ep=S(0)", "ep=S(0)", "", ""),' in declared.read()
    assert b"Centre: current" in declared.ok("explain").stdout


def test_instances_with_compute_functions_must_agree(declared):
    command = records(
        declared, record("a", "OddName", compute="m:f"), record("b", "OddName", compute="m:g")
    )
    assert "`a` (m:f); `b` (m:g)" in declared.fails("EP401", *command)


def test_records_replace_declared_functions_and_override_rules(declared, blocks):
    declared.write(declared.read() + blocks["guarded_loop.py"])
    command = records(declared, record("1", "Indexed", compute="mine:share", experts=["table"]))
    assert patches(declared, command) == [("1", "Indexed", "region", "method")]
    assert declared.read().count("_ep_format") == 1
    assert '"mine:share", "ep=S(0)"' in declared.read()


def test_a_record_applies_only_to_its_own_file(declared):
    before = declared.read()
    result = declared.ok(*records(declared, record("a", "OddName", file="elsewhere.py")))
    assert declared.read() == before
    assert b"the record of `a` matched nothing" in result.stderr


def test_records_that_cannot_hold(declared):
    declared.fails("EP403", *records(declared, record("a", "Table") | {"forward": None}))
    declared.fails("EP403", *records(declared, record("a", "Gone")))
    declared.fails("EP404", *records(declared, record("a", "OddName", function="whole")))
    assert "EP505" in declared.fails("upgrade epweave", *records(declared, version=2))
    declared.fails("records.json", *records(declared, {"name": 3}))
    declared.fails(
        "module:function", *records(declared, record("a", "OddName", compute='"); evil('))
    )


def test_records_of_format_1_open(declared, repository):
    shutil.copy(repository / "fixtures/formats/records-v1.json", declared.folder)
    declared.path.rename(declared.folder / "declared_blocks.py")
    kinds = [patch[2] for patch in patches(declared, ["rewrite", "--records", "records-v1.json"])]
    assert kinds == ["region", "generic", "loop"]


INSTALL = "        layers[i].forward = types.MethodType(routed_forward, layers[i])\n"
BOUND = "        layers[i]._forward_impl = types.MethodType(routed_forward_hp_impl, layers[i])\n"


def test_every_install_of_a_bound_function_gets_its_original(project, blocks):
    source = blocks["bound_forward.py"]
    assert BOUND + INSTALL in project.rewrite(source)
    again = "    layers.forward = MethodType(routed_forward, layers)\n"
    project.replace("    return layers", again + "    return layers")
    project.replace("weight[:, None]", "weight.unsqueeze(1)", last=True)
    project.ok("rewrite")
    assert (
        "    layers._forward_impl = MethodType(routed_forward_hp_impl, layers)\n" + again
        in project.read()
    )
    assert project.read().count("unsqueeze") == 2
    project.ok("revert")
    assert project.read() == source.replace(INSTALL, INSTALL + again).replace(
        "weight[:, None]", "weight.unsqueeze(1)"
    )


def test_a_recorded_bound_function_with_a_compute_function(project, blocks):
    project.write(blocks["bound_forward.py"])
    command = records(
        project,
        record("0", "Module", function="routed_forward", compute="m:f")
        | {"source_file": "torch.py"},
    )
    assert patches(project, command) == [("0", "Module", "region", "bound-function")]
    project.ok("rewrite", "--check")
    project.ok("revert")
    assert project.read() == blocks["bound_forward.py"]


def test_a_bound_function_that_is_edited_or_no_longer_installed(project, blocks):
    project.rewrite(blocks["bound_forward.py"])
    project.replace("zeros_like", "ones_like")
    project.fails("EP301", "rewrite")
    project.ok("rewrite", "--force")
    project.replace(BOUND + INSTALL, "")
    project.fails("EP404", "rewrite")


def test_a_plan_resolves_patterns_and_must_hold_every_record(declared, repository):
    plan = json.loads((repository / "fixtures/formats/plan-v1.json").read_text())
    first = plan["boundaries"][0] | {"class": "Centre", "source_classes": ["Centre"]}
    plan["boundaries"] = [first | {"fqn": "a.0"}, first | {"fqn": "b"}]
    (declared.folder / "plan.json").write_text(json.dumps(plan))
    settings(declared, '[[boundary]]\nmatch = "a.*"\nin_src = "R"\n')
    with_plan = ["--plan", "plan.json"]
    command = records(declared, record("c", "Centre", experts=()))
    declared.fails("EP407: the plan lacks the recorded c", *command, *with_plan)
    assert patches(declared, ["rewrite", *with_plan]) == [("a.0", "Centre", "generic", "method")]
