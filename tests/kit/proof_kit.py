"""Plugins' models in the test's own process, and proofs that a test can go on to experiment with."""

from contextlib import contextmanager

from porter.proof.declared import DeclaredComparison, trial
from porter.proof.driver import prove
from porter.proof.hosted import Hosted
from porter.support.errors import BugInWorker, ModelFailed, PorterError
from porter.verdict.standard import WithinTolerance


class InProcess:
    """Stands in for a worker, whose start would take most of a test's time."""

    def __init__(self, title, host, needs, environment):
        self.title, self._host = title, host()

    def call(self, method, *positional, **named):
        try:
            return getattr(self._host, method.__name__)(*positional, **named)
        except (PorterError, BugInWorker):
            raise
        except Exception as error:
            raise ModelFailed(f"{self.title} failed with {error!r}") from error

    tell = call

    def submit(self, method, *positional, **named):
        return lambda: self.call(method, *positional, **named)

    def close(self):
        pass


@contextmanager
def proven_plan(plan, oracle):
    """Prove a plan's target within 1e-4. Give a function that finds the first tap to fail in a variant of it."""
    with Hosted(plan.target) as target:
        target.build((name, plan.tensor(name)) for name in plan.shapes())
        with prove(DeclaredComparison(oracle, target), WithinTolerance(1e-4)) as proof:
            assert proof.report().passed

            def first_failure(settings=None, replaced=None):
                failed = trial(proof, settings, replaced).failed
                return next((tap for probe, tap in target.taps.items() if probe in failed), None)

            yield first_failure
