"""Which of a finding's tested values lie on its failing side, and which inside its band."""

from itertools import dropwhile, takewhile

from harness.records.result import Finding, ValueRow


def failing_side(finding: Finding) -> list[ValueRow]:
    """Return the row of `fails_at` and the rows beyond it, the nearest to the passing side first."""
    rows = reversed(finding.tested) if finding.small_values_fail else finding.tested
    return list(dropwhile(lambda row: row.value != finding.fails_at, rows))


def inside_band(finding: Finding) -> list[ValueRow]:
    """Return the rows of a band from its first failure up to, but without, the value from which all failed."""
    return list(takewhile(lambda row: row.value != finding.always_fails_from, failing_side(finding)))


def fails_beyond(finding: Finding) -> bool:
    """Return True if the finding's failure was also seen at a value beyond `fails_at`."""
    return any(row.failures for row in failing_side(finding)[1:])
