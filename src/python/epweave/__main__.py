"""`python -m epweave`: the jobs that need torch. The `epweave` program does the rest."""

from __future__ import annotations

import argparse
import importlib
import sys

from ._compat.versions import require
from ._errors import ExpertParallelError

# Each module has `add_arguments(parser)` and `run(arguments) -> int`, and is imported when used.
_COMMANDS = {
    "compare": ("_diagnostics.compare", "Find the first tensor that differs between two dumps"),
    "record": (
        "_inspection.record",
        "Build a model without weights, and write down its MoE blocks",
    ),
    "report": (
        "_diagnostics.report",
        "Merge the traces of epweave.profile, and say who held the others up",
    ),
    "run": ("_run.command", "Run an unchanged script with its experts spread over the ranks"),
    "verify": (
        "_inspection.verify",
        "Check a small copy of a model on local ranks against one process",
    ),
}


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m epweave", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary + ".")
        if words[:1] != [name]:
            continue
        try:
            if module_name.startswith("_inspection."):
                require("torch")
            module = importlib.import_module(f".{module_name}", __package__)
        except ModuleNotFoundError as error:
            parser.exit(2, f"error: `{name}` needs {error.name}; install it with pip\n")
        except ExpertParallelError as error:
            parser.exit(2, f"error: {error}\n")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except (ExpertParallelError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
