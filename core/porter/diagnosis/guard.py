"""A bug in the search for a cause is reported, and does not cost the user the verdict."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from porter.support.errors import PorterError
from porter.support.modules import failure
from porter.verdict.report import Report


@contextmanager
def surviving_bugs(report: Report) -> Iterator[None]:
    try:
        yield
    except PorterError:
        raise
    except Exception as error:
        if os.environ.get("PORTER_DEBUG"):
            raise
        report.notes.append(
            f"A bug in porter ended the search for the cause: {failure(error)}. PORTER_DEBUG=1 shows where."
        )
