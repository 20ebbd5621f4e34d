"""Ways to lay out the same Python program differently."""

import io
import re
import tokenize


def _tokens(text):
    return list(tokenize.generate_tokens(io.StringIO(text).readline))


def _code_lines(text):
    """Each line, and whether it starts outside every string."""
    inside = set()
    for token in _tokens(text):
        inside.update(range(token.start[0] + 1, token.end[0] + 1))
    return [(line, number not in inside) for number, line in enumerate(text.splitlines(), 1)]


def _map_lines(text, change):
    return "".join((change(line) if code else line) + "\n" for line, code in _code_lines(text))


def _after_tokens(text, insertion):
    """Inserts `insertion(token, bracket depth)` after tokens that stand outside f-strings."""
    lines, depth, in_fstring, inserts = text.splitlines(keepends=True), 0, 0, []
    for token in _tokens(text):
        kind = tokenize.tok_name[token.type]
        in_fstring += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        if kind == "OP" and not in_fstring:
            depth += (token.string in "([{") - (token.string in ")]}")
            inserts.append((*token.end, insertion(token, depth)))
    for row, column, extra in reversed(inserts):
        lines[row - 1] = lines[row - 1][:column] + extra + lines[row - 1][column:]
    return "".join(lines)


def one_line_bodies(text, rng):
    simple = r"(?m)^( +)((?:if|for) .*:)\n\1    ([^ #\n].*[^:,(\n])\n(?!\1 |\n\1 )"
    return re.sub(simple, lambda m: f"{m[1]}{m[2]} {m[3]}{rng.choice(['', ';'])}\n", text)


def broken_lines(text, rng):
    def insertion(token, depth):
        if rng.random() > 0.1 or token.string not in ("(", "[", ",", "*", "+", "=", "==", "."):
            return ""
        indent = " " * rng.randrange(0, 14)
        return rng.choice(["\n", "  # why\n"]) + indent if depth else " \\\n" + indent

    return _after_tokens(text, insertion)


def comments(text, rng):
    ends = {token.start[0] for token in _tokens(text) if token.type == tokenize.NEWLINE}
    result = []
    for number, line in enumerate(text.splitlines(), 1):
        result.append(line + ('  # it\'s "odd" (' if number in ends and rng.random() < 0.3 else ""))
        if number in ends and rng.random() < 0.3:
            result.append(" " * rng.randrange(0, 18) + rng.choice(["", "# self.experts[0]\\"]))
    return "\n".join(result) + "\n"


def under_if(text, rng):
    return "if True:\n" + _map_lines(text, lambda line: "    " + line if line else line)


def other_indent(text, rng):
    unit = rng.choice(["\t", " ", "  ", "        ", "\t\t"])
    return _map_lines(
        text, lambda line: re.sub("^(    )*", lambda m: unit * (len(m[0]) // 4), line)
    )


def form_feeds(text, rng):
    return re.sub(
        r"(?m)^(?=\s*(def|class|for .*:$|return) )", lambda _: "\f" * (rng.random() < 0.4), text
    )


def no_final_newline(text, rng):
    return text.rstrip("\n")


def line_ends(text, rng):
    ends = rng.choice([["\r\n"], ["\r\n", "\n"], ["\r"]])
    return re.sub("\n", lambda _: rng.choice(ends), text)


def encode(text, rng):
    # In GBK and Shift JIS, the last byte of these characters is a backslash.
    name, word = rng.choice(
        [
            ("utf-8", "größe"),
            ("utf-8-sig", "größe"),
            ("latin-1", "größe"),
            ("gbk", "癨"),
            ("shift_jis", "表"),
        ]
    )
    text = re.sub(r"\bchosen\b", f"chosen_{word}", text)
    coding = "" if name.startswith("utf") else f"# -*- coding: {name} -*-\n"
    return f'{coding}NOTE = "{word}"\n{text}'.encode(name)


STEPS = [one_line_bodies, under_if, other_indent, broken_lines, comments, form_feeds]
STEPS += [no_final_newline, line_ends]


def vary(text, rng):
    for step in STEPS:
        if rng.random() < 0.5:
            text = step(text, rng)
    return encode(text, rng)
