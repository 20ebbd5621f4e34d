"""Large bodies of Python with no MoE block in them."""

import importlib.util
import sysconfig
from pathlib import Path


def test_the_standard_library_and_torch_are_left_alone(project):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    # torch.testing holds real MoE models.
    paths = [
        path
        for path in torch.iterdir()
        if path.suffix == ".py" or (path.is_dir() and path.name != "testing")
    ]
    result = project.ok("rewrite", "--check", "--strict", sysconfig.get_path("stdlib"), *paths)
    (summary,) = result.stderr.decode().splitlines()
    assert summary.endswith("files left unchanged")
    assert int(summary.split()[0]) > 2000
