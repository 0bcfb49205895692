"""Compare the tables of a checkpoint that was ported elsewhere, since a proof looks up only a few of their rows."""

import numpy as np

from porter.jobs.port.source import Source
from porter.mapping.table import expand
from porter.proof.unreached import differing_rows
from porter.support.errors import some
from porter.verdict.report import Cause, Report

_ROWS_AT_ONCE = 1024


def audit(report: Report, source: Source, ported: Source) -> None:
    """Turns a pass into a failure if any row differs."""
    tables = [f"{layer.name}.{role}" for layer in ported.model.layers() for role in layer.looked_up]
    if not report.passed or not tables or not source.stored or not ported.stored:
        return
    origins, homes = expand(source.model).homes(), expand(ported.model).homes()
    for table in (table for table in tables if table in homes and table in origins):
        name = homes[table].stored
        expected = origins[table].read(source.read(origins[table].stored), source.model)[table]
        actual = homes[table].read(ported.read(name), ported.model)[table]
        count = min(len(expected), len(actual))
        bands = [slice(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE)]
        differs = np.concatenate([differing_rows(expected[band], actual[band], report.tolerance) for band in bands])
        if differs.any():
            rows = some([str(row) for row in np.flatnonzero(differs)])
            report.passed, report.first_divergence = False, name
            report.cause = Cause("weights-differ", f"rows {rows} of {name} differ from the source's.")
            report.notes.insert(0, "The outputs agree on every input that was tried, since none looked those rows up.")
            return
        if len(actual) < len(expected):
            report.notes.append(f"{name} has only the first {len(actual)} of the source's {len(expected)} rows.")
