"""Read the examples out of a page of the docs, and run them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from helpers import TESTS, python

ROOT = TESTS.parent
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def commands(block):
    """Each command of a console block, and the output that the page shows for it."""
    return [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", block)[1:]]


def run_command(line):
    words = shlex.split(line)
    return subprocess.run(words if words[0] == "cc" else [sys.executable, "-m", *words], capture_output=True, text=True)


def run_code(language, block):
    """A block that starts with a file's name is saved under it."""
    if name := re.match(r"(?:#|//) (\w+\.\w+)\n", block):
        Path(name[1]).write_text(block, encoding="utf-8")
    elif language == "python":
        python(block)
