"""This module writes the text of the report, all of which passes through the redactor."""

import re
from collections.abc import Sequence

from localspec.doctor.privacy import Redactor
from localspec.doctor.results import CheckResult

_LOG_LINES, _LINE_LENGTH = 60, 400
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def verdict(results: Sequence[CheckResult]) -> str:
    bad = [result.check.title for result in results if result.is_bad]
    if bad:
        return f"{len(bad)} of {len(results)} checks did not pass: {'; '.join(bad)}."
    if any(result.state == "interrupted" for result in results):
        return "The checks were interrupted."
    skipped = sum(result.state == "skipped" for result in results)
    if skipped:
        return f"{len(results) - skipped} checks passed, and {skipped} did not apply."
    return f"All {len(results)} checks passed."


def markdown(results: Sequence[CheckResult], redactor: Redactor) -> str:
    def redacted(text: str) -> list[str]:
        # Lines are cut last, since a part of a name would not be recognised.
        lines = redactor.message(_CONTROLS.sub("", text)).splitlines()
        return [line[:_LINE_LENGTH] for line in lines if line.strip()][-_LOG_LINES:]

    lines = ["# localspec doctor --report", "", verdict(results), ""]
    lines += ["| Check | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {r.check.title} | {r.state} | {r.seconds:.0f} |" for r in results]
    for result in results:
        lines += ["", f"## {result.check.title}", ""]
        if result.state == "passed":
            lines.append(redactor.fact(result.summary))
        else:
            lines += [f"**{result.state.capitalize()}.**", *_quoted(redacted(result.summary))]
        if result.lines:
            lines += ["", *map(redactor.fact, result.lines)]
        lines += _quoted([line for note in result.notes for line in redacted(note)])
        # The first check's log has what the back ends say of their devices and drivers.
        wanted = result is results[0] or result.state not in ("passed", "skipped")
        if wanted and (log := redacted(result.log)):
            lines += ["", "Its log ends:", *_quoted(log)]
    return "\n".join(lines) + "\n"


def _quoted(lines: Sequence[str]) -> list[str]:
    """Indents the lines as a code block, which no text inside can close."""
    return ["", *(f"    {line}" for line in lines)] if lines else []
