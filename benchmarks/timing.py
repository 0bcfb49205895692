"""Time whole processes in turns, and print ratios. Imports no numpy: a child starts with this one's peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

PORTER = [sys.executable, "-m", "porter"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    #: The peak of the largest single process.
    mib: float


def measure(*command: object, **environment: object) -> Cost:
    env = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return Cost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def in_turns(rounds: int, *contestants: Callable[[], Cost]) -> list[Cost]:
    """Each one's median time and highest peak, after a round that only warms the disk cache."""
    costs = [[contestant() for contestant in contestants] for _ in range(rounds + 1)][1:]
    return [
        Cost(statistics.median(one.seconds for one in own), max(one.mib for one in own))
        for own in zip(*costs, strict=True)
    ]


def heading() -> None:
    print("| Work | Baseline | porter | Ratio | Goal |\n|---|---|---|---|---|", flush=True)


def row(work: str, baseline: Cost, ours: Cost, ratio: float | None = None, mib: float | None = None) -> None:
    found = ours.seconds / baseline.seconds
    goals = [f"{ratio}×"] * bool(ratio) + [f"{mib} MiB"] * bool(mib)
    missed = found > (ratio or found) or ours.mib > (mib or ours.mib)
    costs = " | ".join(f"{one.seconds:.2f} s, {one.mib:.0f} MiB" for one in (baseline, ours))
    print(f"| {work} | {costs} | {found:.2f}× | {', '.join(goals)}{' (missed)' * missed} |", flush=True)
