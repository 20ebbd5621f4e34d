"""Models whose source was never rewritten, on two ranks against one process."""

import ast
import copy
import importlib.util
import linecache
import logging
import shutil
import sys
import traceback
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parity import assert_matches_one_process, assert_same_state, tokens
from torch import nn

import epweave

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"

HEAD = """
import functools
import torch
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

def doubled(function):
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)
    return wrapper

def shifted(cls):
    forward = cls.forward
    cls.forward = functools.wraps(forward)(lambda self, x: forward(self, x) + 1)
    return cls
"""
LOOP = """
        chosen = self.gate(x).argmax(-1)
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            out[chosen == i] = expert(x[chosen == i])
"""
PLAIN = f"""{HEAD}
class Block(Base):
    def forward(self, x):{LOOP}
        return out.view(x.shape[0], getattr(self, "width", 8))
"""
STYLES = {
    "decorated": f"""{HEAD}
@shifted
class Block(Base):
    @doubled
    @torch.autocast("cpu", enabled=False)
    def forward(self, x, scale=3, *, offset=[5]):{LOOP}
        return out * scale + offset[0]
""",
    "private helper": f"""{HEAD}
class Block(Base):
    __scale = 3
    def forward(self, x):
        return self._mix(x) + x
    def _mix(self, x):{LOOP}
        return out * self.__scale
""",
    "bound at the start": f"""{HEAD}
class Block(Base):
    def __init__(self):
        super().__init__()
        self.run = self.mix
    def forward(self, x):
        return self.run(x)
    def mix(self, x):{LOOP}
        return out
""",
    "made in a function": f"""{HEAD}
def make(scale):
  class Block(Base):
    def forward(self, x):{LOOP}
        return out * scale
  return Block
Block = make(3)
""",
    "defined twice": f"""{HEAD}
if True:
  class Block(Base):
    def forward(self, x):{LOOP}
        return out * 2
else:
  class Block(Base):
    def forward(self, x):{LOOP}
        return out * 3
""",
    "in a registry": f"""{HEAD}
class Known(Base):
    names = set()
    def __init_subclass__(cls, *, name):
        cls.names.add(name)
class Block(Known, name="block"):
    def forward(self, x):{LOOP}
        return out
""",
    "latin-1 and CRLF": f"# coding: latin-1\n{PLAIN}".replace("out.view", "len('é') * out.view"),
}


def refused(pattern):
    return pytest.raises(epweave.ExpertParallelError, match=pattern)


def imported(path):
    spec = importlib.util.spec_from_file_location(f"unedited_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.manual_seed(0)
    return module


def written(folder, text, name="model.py"):
    path = folder / name
    path.write_bytes(text.replace("\n", "\r\n").encode("latin-1"))
    return path


def run(model, rank):
    return model(tokens(rank, 9 + rank, 8))


def _matches(paths):
    for path in paths:
        before, module = path.read_bytes(), imported(path)
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        attributes = [dict(vars(cls)) for cls in classes]
        model, reference = assert_matches_one_process(module.Block(), run)
        assert_same_state(model, reference)
        assert isinstance(model, type(reference)), path
        assert repr(type(model)) == repr(type(reference))
        assert [dict(vars(cls)) for cls in classes] == attributes
        assert not any(hasattr(each, "ep_enable") for each in reference.modules())
        assert path.read_bytes() == before


def test_every_kind_of_block(two_ranks):
    two_ranks.run(_matches, sorted(FIXTURES.glob("blocks/*.py")))


@pytest.mark.parametrize("style", STYLES)
def test_however_the_class_is_made(two_ranks, tmp_path, style):
    two_ranks.run(_matches, [written(tmp_path, STYLES[style])])


def _notebook():
    module, name = types.ModuleType("cell"), "<cell-1>"
    linecache.cache[name] = len(PLAIN), None, PLAIN.splitlines(keepends=True), name
    for statement in ast.parse(PLAIN).body:  # As IPython runs a cell.
        exec(compile(ast.Module([statement], []), name, "exec"), vars(module))
    torch.manual_seed(0)
    assert_matches_one_process(module.Block(), run)


def test_a_class_from_a_notebook(two_ranks):
    two_ranks.run(_notebook)


def _says_and_traces(path):
    module, said = imported(path), []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("epweave").addHandler(handler)
    model = epweave.parallelize(module.Block())
    epweave.parallelize(module.Block())
    logging.getLogger("epweave").removeHandler(handler)
    assert len(said) == (dist.get_rank() == 0)
    assert all("rewrote Block in memory" in s and f"rewrite --diff {path}`" in s for s in said)

    model.width = 7
    with pytest.raises(RuntimeError, match="invalid for input") as caught:
        run(model, 0)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.filename, frame.line) == (str(path), PLAIN.splitlines()[-1].strip())


def test_it_is_said_once_and_tracebacks_show_the_file(two_ranks, tmp_path):
    two_ranks.run(_says_and_traces, written(tmp_path, PLAIN))


def _left_as_it_was(path):
    module = imported(path)
    model = module.Block()
    with refused("there is no executor"):
        epweave.parallelize(model, executor="fast")
    assert type(model) is module.Block

    def forward(self, x):
        return x

    with pytest.MonkeyPatch.context() as patch, refused("`forward` cannot be rewritten in memory"):
        patch.setattr(module.Block, "forward", forward)
        epweave.parallelize(model)
    dist.barrier()
    if dist.get_rank() == 0:
        written(path.parent, PLAIN.replace("argmax", "argmin") + "\n")
    dist.barrier()
    with refused("start Python again if the file has changed"):
        epweave.parallelize(copy.deepcopy(model))


def test_what_runs_must_be_what_the_file_says(two_ranks, tmp_path):
    two_ranks.run(_left_as_it_was, written(tmp_path, PLAIN))


def _declared(folder):
    sys.path.append(str(folder))
    model = epweave.parallelize(imported(folder / "declared_blocks.py").Indexed())
    assert len(model.table.weight.to_local()) == len(epweave.local_experts(model)) == 2


def test_settings_hold(two_ranks, tmp_path):
    two_ranks.run(_declared, shutil.copytree(FIXTURES / "declared", tmp_path / "declared"))


def _one_block_refused(unsafe, safe):
    model = nn.Sequential(imported(safe).Block(), imported(unsafe).Block())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epweave.parallelize(model)

    ours = [str(w.message) for w in caught if w.category is epweave.ExpertParallelWarning]
    assert [f"{unsafe}:" in text for text in ours] == [True] * (dist.get_rank() == 0)
    assert [hasattr(block, "ep_enable") for block in model] == [True, False]


UNSAFE = PLAIN.replace("return out", "yield out")


def test_a_refused_block_is_named(two_ranks, tmp_path):
    paths = written(tmp_path, UNSAFE, "unsafe.py"), written(tmp_path, PLAIN)
    two_ranks.run(_one_block_refused, *paths)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (UNSAFE, "", r"no block .*; Block \(.*model\.py:\d+, EP2\d\d\)"),
        (PLAIN, "exclude = ['model.py']", "settings exclude"),
        (PLAIN, "exlude = []", r"epweave\.toml:1: unknown key"),
        (f"{HEAD}\nBlock = Base".replace("experts", "heads"), "", "none of its classes calls"),
    ],
    ids=["refused", "excluded", "broken settings", "dense"],
)
def test_why_there_is_no_block(tmp_path, text, settings, message):
    (tmp_path / "epweave.toml").write_text(settings)
    with refused(message):
        epweave.parallelize(imported(written(tmp_path, text)).Block())


def test_a_file_that_was_rewritten_after_its_import(tmp_path, run_epweave):
    model = imported(written(tmp_path, PLAIN)).Block()
    assert run_epweave("rewrite").returncode == 0
    with refused("imported before it was rewritten. Start Python again"):
        epweave.parallelize(model)
