"""What depth costs in match and compare: python benchmarks/depth.py [WORK...] [--depth N] [--rounds N]"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

from timing import Cost, heading, in_turns, measure, row

WORK = Path(__file__).resolve().parent / "depth_work.py"
_ROWS = {
    "match": "`match` a Llama into a fused one with RoPE on pairs",
    "llama": "`compare` a Llama with a fault in its last block",
    "cnn": "`compare` a residual CNN with a fault in its last block",
}
#: The seconds and MiB, by the target's framework.
_SMOLLM2_GOALS = {"torch": (120, 4096), "nnx": (180, 5120), "mlx": (180, 5120)}


def call_alone(work: str, depth: int) -> Cost:
    """Without the start of the process and its imports, which would flatter the ratio."""
    done = subprocess.run([sys.executable, WORK, work, str(depth)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{work} failed at depth {depth}:\n{done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()[-2:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(_ROWS)}, smollm2, hunt")
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    works, depths = options.works or [*_ROWS, "smollm2", "hunt"], (options.depth, 10 * options.depth)
    if unknown := set(works) - {*_ROWS, "smollm2", "hunt"}:
        parser.error(f"no such work: {', '.join(sorted(unknown))}")
    heading()
    for work in works:
        if work in _ROWS:
            costs = in_turns(options.rounds, *(partial(call_alone, work, depth) for depth in depths))
            row(f"{_ROWS[work]}: {depths[0]} blocks, then {depths[1]}", *costs, 12)
        elif work == "hunt":
            costs = in_turns(options.rounds, *(partial(call_alone, work, budget) for budget in (0, 1)))
            row("`compare` trained SmolLM2-135M with its twin: on the given input only, then with the hunt", *costs)
        else:
            for framework, (seconds, mib) in _SMOLLM2_GOALS.items():
                loading, matching = (measure(sys.executable, WORK, step, framework) for step in ("load", "smollm2"))
                goal = f"within {seconds} s" + " (missed)" * (matching.seconds > seconds)
                row(f"Load trained SmolLM2-135M; then `match` it into {framework}, {goal}", loading, matching, mib=mib)


if __name__ == "__main__":
    main()
