"""Give the diagnosis what a port or a verification knows about the right answer."""

from contextlib import ExitStack

from porter.declare.inputs.batch import Batch
from porter.diagnosis.declared import diagnose
from porter.frameworks.framework import framework_of, needs
from porter.jobs.port.hosting import in_float32
from porter.jobs.port.live_source import Live
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan, retarget
from porter.proof.declared import DeclaredProof
from porter.proof.hosted import Hosted
from porter.proof.sides import Witness
from porter.support import requirements
from porter.support.errors import PorterError
from porter.verdict.report import Report


def explain(proof: DeclaredProof, report: Report, plan: Plan | None = None) -> None:
    """`plan` is given for the user's own class, which the flavour's own model can then be set beside."""
    live = proof.oracle if isinstance(proof.oracle, Live) else None
    with ExitStack() as stack:

        def witness(batch: Batch) -> Witness | None:
            found = live.witness(batch) if live else None
            if found or plan is None:
                return found
            if not all(map(requirements.is_installed, needs(plan.target.flavour))):
                return None
            twin = stack.enter_context(Hosted(plan.target))
            twin.build(in_float32((name, plan.tensor(name)) for name in plan.shapes()))
            return Witness(twin.runner, twin.fed(batch))

        if proof.tally.first_failure:
            diagnose(proof, report, witness, _right_plan(live.source, proof) if live else None)


def _right_plan(source: Source, proof: DeclaredProof) -> Plan | None:
    if framework_of(source.model.flavour).is_file or not proof.target.by_plugin:
        return None
    try:
        return source.plan(retarget(source.model, proof.target.model.flavour, trim=proof.trim))
    except PorterError:  # a checkpoint that was ported by hand need not be one that porter could make
        return None
