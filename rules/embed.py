"""Write the C++ table that builds the rule files into the binary."""

import sys
from pathlib import Path

RULES = Path(__file__).resolve().parent


def entry(path: Path) -> str:
    content = path.read_bytes()
    escaped = "".join(f"\\{byte:03o}" for byte in content)
    name = path.resolve().relative_to(RULES).as_posix()
    return f'      {{"{name}", std::string("{escaped}", {len(content)})}},\n'


def main() -> None:
    output, *inputs = map(Path, sys.argv[1:])
    output.write_text(
        '#include "contract/rule_file.h"\n\n'
        "std::vector<epweave::RuleFile> epweave::builtin_rule_files() {\n"
        f"  return {{\n{''.join(map(entry, inputs))}  }};\n}}\n"
    )


if __name__ == "__main__":
    main()
