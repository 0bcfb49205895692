"""A run as JUnit XML, for CI servers."""

import re
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from porter.zoo.result import could_not_run
from porter.zoo.trends import CaseOutcome, ParityRun

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ELEMENTS = {"failed": "failure", "error": "error", "skipped": "skipped", "passed": "system-out"}


def render(run: ParityRun) -> str:
    if run.interrupted:
        # A CI server reads only this file, which must not look like a pass.
        run = replace(run, outcomes=[*run.outcomes, CaseOutcome(could_not_run("the whole run", "", run.headline()))])
    counts = run.counts()
    totals = {
        "tests": str(len(run.outcomes)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"]),
        "time": f"{run.seconds:.1f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, name="porter", skipped=str(counts["skipped"]), timestamp=run.started)
    for outcome in run.outcomes:
        result, remarks = outcome.result, "\n".join(outcome.remarks())
        case = SubElement(suite, "testcase", classname=result.entry, name=result.name, time=str(result.seconds))
        if remarks:
            detail = SubElement(case, _ELEMENTS[result.status])
            detail.text = remarks
            if result.status != "passed":
                detail.set("message", result.message)
            if result.kind:
                detail.set("type", result.kind)
    indent(root)
    text = _NOT_XML.sub(lambda letter: ascii(letter[0])[1:-1], tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
