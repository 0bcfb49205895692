"""A side that makes the runs expected of it early, while the other side starts and computes."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from porter.declare.inputs.batch import Batch
from porter.proof.comparison import Look, Side
from porter.running.survey import Survey
from porter.running.worker import Pending

Seen = TypeVar("Seen")


class Prefetched(Side[Seen]):
    """Sides that live in one worker share one `thread`. Until that stops, nothing else may use the worker."""

    def __init__(self, side: Side[Seen], thread: ThreadPoolExecutor) -> None:
        self.is_live = side.is_live
        self._side = side
        self._thread = thread
        self._has_planned = False
        self._planned: list[tuple[Batch, Look, Future[Seen]]] = []

    def plan(self, runs: Iterable[tuple[Batch, Look]]) -> None:
        """Queue these runs. If one fails, its error is raised when it is asked for."""
        self._has_planned = True
        self._planned += [(batch, look, self._thread.submit(self._run, batch, look)) for batch, look in runs]

    def _run(self, batch: Batch, look: Look) -> Seen:
        return self._side.start(batch, look)()

    def start(self, batch: Batch, look: Look) -> Pending[Seen]:
        for place, (planned, planned_look, outcome) in enumerate(self._planned):
            is_same_run = (planned.nudge, planned.order, planned_look) == (batch.nudge, batch.order, look)
            if planned.inputs is batch.inputs and is_same_run and not outcome.cancelled():
                del self._planned[place]
                return outcome.result
        self._thread.shutdown(cancel_futures=True)
        return self._side.start(batch, look)

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        self._take_worker_back()
        return self._side.survey(batch, in_depth=in_depth)

    def longest_sum(self, batch: Batch) -> int:
        self._take_worker_back()
        return self._side.longest_sum(batch)

    def kernel_rounding(self, batch: Batch) -> float | None:
        return self._side.kernel_rounding(batch)

    def declares(self, batch: Batch) -> bool:
        self._take_worker_back()
        return self._side.declares(batch)

    def _take_worker_back(self) -> None:
        if self._has_planned:
            self._thread.shutdown(cancel_futures=True)
