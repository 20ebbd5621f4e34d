"""Runs the small models of fixtures/cases, rewritten, against their original source.

    @cases.each("training")
    def test_case(two_ranks, binary, case):
        case.check(two_ranks, binary)

A case is a file that defines `Block`, and `NAME.lib.py` beside it is its `lib` module. Its first
line is `# expect: right`, or `# expect: right or an error` where epweave may say no instead: with a
code from `rewrite`, or an ExpertParallelError that is no timeout. A warning is never enough. With
`# expect: untouched`, `rewrite` must neither change it nor say anything.

A case takes four steps of SGD, and is right if it then matches one process or plain data
parallelism. It may define `call(model, x, rank)`, a further loss `extra(model)`, `H`, `ROWS` (by
rank) and `STEPS`. Or it defines `scenario(original, rewritten, rank)`, which gets both modules and
returns "right" or what is wrong.
"""

import functools
import importlib.util
import re
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import held

import epweave
from epweave._parallel_model import is_parallel

CASES = Path(__file__).resolve().parents[2] / "fixtures/cases"
RIGHT, WRONG, REFUSED, RAISES, WARNS = "right", "wrong", "refused", "raises", "warns"
UNTOUCHED = "passed over in silence"
NOT_BATCHED = "its loop cannot be batched"
ALLOWED = {
    "right": [RIGHT],
    "right or an error": [RIGHT, REFUSED, RAISES],
    "untouched": [UNTOUCHED],
}


class Outcome(NamedTuple):
    kind: str  # REFUSED is by `rewrite`. RAISES and WARNS are at run time.
    text: str = ""
    way: str = ""  # If it is right: that of its blocks' last calls, or several joined by "+".


@dataclass(frozen=True)
class Case:
    folder: str
    name: str

    def check(self, ranks, binary, **options):
        """Asserts what the first line expects, and returns the outcome."""
        outcome = self.outcome(ranks, binary, **options)
        first_line = (CASES / self.folder / f"{self.name}.py").read_text().partition("\n")[0]
        allowed = ALLOWED[first_line.removeprefix("# expect: ")]
        assert outcome.kind in allowed, f"{outcome.kind}: {outcome.text}"
        return outcome

    def check_way(self, ranks, binary, gathered, errors):
        """The two tables give a part of the reason, by name. A case in neither must dispatch."""
        kind, text, way = self.check(ranks, binary)
        if self.name in errors:
            assert kind != RIGHT
        else:
            assert way == ("gather" if self.name in gathered else "dispatch"), f"{kind}: {text}"
        assert (gathered | errors).get(self.name, "") in text

    def outcome(self, ranks, binary, **options):
        """`options` go to `parallelize`, unless the case has a scenario."""
        original, rewritten = self.folders(binary)
        if all(f.read_bytes() == (rewritten / f.name).read_bytes() for f in original.glob("*.py")):
            said = _rewritten(binary, self.folder)[1]
            code = re.search(rf"rewritten/{self.name}/.*?(EP\d{{3}}.*)", said)
            return Outcome(REFUSED, code[1]) if code else Outcome(UNTOUCHED)
        return outcome_on(ranks, original, rewritten, **options)

    def folders(self, binary):
        """The original and the rewritten copy. Each has `model.py`, which `load` imports."""
        root = Path(_rewritten(binary, self.folder)[0].name)
        return root / "original" / self.name, root / "rewritten" / self.name


def outcome_on(ranks, original, rewritten, **options):
    outcomes = ranks.run(_outcome_here, original, rewritten, options)
    if len({outcome.kind == RAISES for outcome in outcomes}) > 1:
        ranks.restart()  # They may be out of step.
    # One rank's error or warning speaks for all.
    return min(outcomes, key=lambda o: (RAISES, WARNS, WRONG, RIGHT).index(o.kind))


def cases_in(folder):
    paths = sorted((CASES / folder).glob("*.py"))
    return [Case(folder, path.stem) for path in paths if not path.name.endswith(".lib.py")]


def each(folder):
    return pytest.mark.parametrize("case", cases_in(folder), ids=lambda case: case.name)


@functools.cache
def _rewritten(binary, folder):
    """A folder that lasts as long as the process, and what one `rewrite` of it printed."""
    root = tempfile.TemporaryDirectory(prefix="epweave-cases-")
    for case in cases_in(folder):
        for side in ("original", "rewritten"):
            (target := Path(root.name, side, case.name)).mkdir(parents=True)
            for suffix, name in ((".py", "model.py"), (".lib.py", "lib.py")):
                if (source := CASES / folder / f"{case.name}{suffix}").exists():
                    (target / name).write_bytes(source.read_bytes())
    done = subprocess.run(
        [binary, "rewrite", "rewritten"], cwd=root.name, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return root, done.stderr


def load(folder):
    spec = importlib.util.spec_from_file_location(
        f"{folder.parent.name}_{folder.name}", folder / "model.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules.pop("lib", None)
    sys.path.insert(0, str(folder))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(folder))
    return module


def _outcome_here(original, rewritten, options):
    original, rewritten = load(original), load(rewritten)
    scenario = getattr(original, "scenario", functools.partial(compare, **options))
    spy = mock.patch.object(epweave, "parallelize", wraps=epweave.parallelize)
    with warnings.catch_warnings(record=True) as warned, spy as parallelize:
        warnings.simplefilter("always", epweave.ExpertParallelWarning)
        try:
            said = scenario(original, rewritten, dist.get_rank())
        except epweave.ExpertParallelError as error:
            if "timed out" in str(error):
                raise
            return Outcome(RAISES, str(error))
    for warning in warned:
        if issubclass(warning.category, epweave.ExpertParallelWarning):
            return Outcome(WARNS, str(warning.message))
    if said != RIGHT:
        return Outcome(WRONG, said)
    models = [call.args[0] for call in parallelize.call_args_list if is_parallel(call.args[0])]
    blocks = [block for model in models for block in epweave.describe(model).values()]
    ways = "+".join(sorted({block.way for block in blocks}))
    return Outcome(RIGHT, "; ".join({block.reason for block in blocks}), ways)


def compare(original, rewritten, rank, **options):
    ranks, steps = range(dist.get_world_size()), range(getattr(original, "STEPS", 4))
    start = _build(original).state_dict()

    # One process takes every rank's batch in turn. Replicas each keep state of their own.
    single, replicas = _build(original), [_build(original) for _ in ranks]
    references = []
    for models in ([single] * len(ranks), replicas):
        seen = [{} for _ in ranks]
        for step in steps:
            for other, model in enumerate(models):
                seen[other] |= _one_pass(original, model, other, step)
            _descend(list(dict.fromkeys(models)), 0.1 / len(ranks))
        seen[0] |= _changes(start, models[0].state_dict())
        references.append(seen[rank])

    model, got = epweave.parallelize(_build(rewritten), **options), {}
    for step in steps:
        got |= _one_pass(rewritten, model, rank, step)
        epweave.reduce_gradients(model)
        _descend([model], 0.1)
    got |= _changes(start, epweave.full_state_dict(model))

    differences = [_first_difference(got, reference) for reference in references]
    if all(differences):
        return differences[0]
    return RIGHT if held(model) < held(single) else "this rank holds every expert"


def _build(module):
    torch.manual_seed(3)
    return module.Block()


def _one_pass(module, model, rank, step):
    rows = getattr(module, "ROWS", (12, 20))
    generator = torch.Generator().manual_seed(rank + 10 * step)
    x = torch.randn(rows[rank % len(rows)], getattr(module, "H", 8), generator=generator)
    x.requires_grad_()
    y = module.call(model, x, rank) if hasattr(module, "call") else model(x)
    seen = {"output": y}
    loss = (y * torch.arange(y.numel()).view(y.shape).cos()).sum() / 16
    if hasattr(module, "extra"):
        seen["extra"] = torch.as_tensor(module.extra(model))
        loss = loss + seen["extra"].sum()
    seen = {name: value.detach().clone() for name, value in seen.items()}
    if loss.requires_grad:
        loss.backward()
    if x.grad is not None:
        seen["input gradient"] = x.grad
    return {f"{name} {step}": value for name, value in seen.items()}


@torch.no_grad()
def _descend(models, rate):
    """Each model takes the sum of all their gradients."""
    for copies in zip(*(model.parameters() for model in models), strict=True):
        gradient = sum(copy.grad for copy in copies if copy.grad is not None)
        for copy in copies:
            copy.sub_(rate * gradient)
            copy.grad = None


def _changes(start, state):
    return {
        key: value.double() - start[key].double()
        if key in start and start[key].shape == value.shape
        else value
        for key, value in state.items()
    }


def _first_difference(got, expected):
    for key, value in expected.items():
        if key not in got or got[key].shape != value.shape:
            return f"{key} is missing or has another shape"
        if value.numel():
            error = (got[key].double() - value.double()).abs().max()
            size = value.double().abs().max()
            if not error <= 1e-3 * size + 2e-6:
                return f"{key} is off by {error:.2g} of {size:.2g}"
    return None
