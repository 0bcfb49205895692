"""Does reading ten times as many column views of one storage take about ten times as long? views.py [COLUMNS]"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import PORTER, heading, in_turns, measure, row

ROWS = 4096
WRITE = """
import sys, torch
for path in sys.argv[2:]:
    matrix = torch.rand(int(sys.argv[1]), int(path.rpartition("-")[2]))
    torch.save({f"column{n}": column for n, column in enumerate(matrix.unbind(1))}, path)
"""


def main(columns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"columns-{count}") for count in (columns, 10 * columns)]
        measure(sys.executable, "-c", WRITE, ROWS, *paths)
        few, many = in_turns(3, *(partial(measure, *PORTER, "inspect", path, "--sha256") for path in paths))
    heading()
    row(f"Hash {10 * columns:,} column views of one storage, against {columns:,}", few, many, 12)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
