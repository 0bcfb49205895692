"""Format generated code with ruff, remove its unused imports and break its long lines."""

import ast
import io
import json
import re
import subprocess
import sys
import tokenize

from porter.support.errors import PorterError

WIDTH = 120
_RULES = ["E", "F", "W", "I"]
#: For the package's pyproject.toml.
SETTINGS = f"\n[tool.ruff]\nline-length = {WIDTH}\n\n[tool.ruff.lint]\nselect = {json.dumps(_RULES)}\n"
#: The width of each piece of a split string. It leaves room for deep indentation.
_PIECE = 60


def text(value: str) -> str:
    """Write a string as a literal in double quotes."""
    escaped = (r"\"" if letter == '"' else repr(letter)[1:-1] for letter in value)
    return f'"{"".join(escaped)}"'


def _ruff(code: str, command: str, *options: str) -> str:
    words = [command, "--isolated", "--no-cache", f"--line-length={WIDTH}", "--target-version=py311", *options, "-"]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "ruff", *words], input=code, capture_output=True, encoding="utf-8", check=False
    )
    if done.returncode:
        raise PorterError(f"ruff could not format the new code ({done.stderr.strip()[-200:]}). Install it again.")
    return done.stdout


def _check(code: str, *options: str) -> str:
    # Every import is a library's, whatever lies in the working folder.
    return _ruff(code, "check", f"--select={','.join(_RULES)}", "--config=src=[]", "--exit-zero", *options)


def _width(line: str) -> int:
    """Give an upper bound on a line's width. A non-ASCII character may take two columns."""
    return sum(1 if letter.isascii() else 2 for letter in line)


def _in_pieces(literal: str) -> str:
    prefix = re.split("['\"]", literal)[0].lower()
    if "b" in prefix:
        return literal
    parsed = ast.parse(literal, mode="eval").body
    pieces = [""]
    for part in parsed.values if isinstance(parsed, ast.JoinedStr) else [parsed]:
        if not isinstance(part, ast.Constant):
            pieces += [ast.unparse(ast.JoinedStr([part])), ""]
            continue
        for letter in str(part.value):
            if _width(pieces[-1]) > _PIECE:
                pieces.append("")
            pieces[-1] = f'"{pieces[-1][1:-1]}{text(letter)[1:-1]}"'
    return f"({' '.join(pieces)})"


def _with_short_strings(code: str) -> str:
    """Split long string literals, which ruff does not do."""
    lines = code.split("\n")
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(code).readline))):
        (first, start), (last, end) = token.start, token.end
        is_long = _width(token.string) > _PIECE and max(map(_width, token.line.split("\n"))) > WIDTH
        if token.type == tokenize.STRING and is_long:
            lines[first - 1 : last] = [lines[first - 1][:start] + _in_pieces(token.string) + lines[last - 1][end:]]
    return "\n".join(lines)


def tidied(code: str) -> str:
    code = _ruff(_check(code, "--fix-only"), "format")
    if (shorter := _with_short_strings(code)) != code:
        code = _ruff(shorter, "format")
    # What is left is the author's own style, such as a variable named l.
    left = {finding["code"] for finding in json.loads(_check(code, "--output-format=json"))}
    return f"# ruff: noqa: {', '.join(sorted(left))}\n{code}" if left else code
