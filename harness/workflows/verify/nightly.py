"""Checks a run in which a known failure did not come, before a comparison may call that failure fixed."""

from harness.probe.failure import one_line
from harness.probe.measures import Counts
from harness.probe.outcome import Status
from harness.records.comparisons import is_clean
from harness.records.events import Planned
from harness.records.expectations import expects_failure, relevant_to
from harness.records.result import Finding, SavedProbe
from harness.records.state import counts_of
from harness.runner import sequences
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.speculative import always_drafts
from harness.workflows.verify import drafting


def doubt_about_fix(runner: Runner, variant: int, finding: Finding) -> str | None:
    """Return why a finding does not show that the expected or the last run's failure is fixed, or None."""
    job = runner.job
    last = next(
        (old for old in job.options.earlier if (old.variant, old.axis) == (finding.variant, finding.axis)), None
    )
    is_expected = any(map(expects_failure, relevant_to(finding.variant, job.scenario.expect)))
    if job.options.git_bisect or not is_clean(finding) or not (is_expected or (last and last.saw_failure)):
        return None
    return _too_few_passes(runner.state.plans[variant], finding) or _lost_drafting(runner, variant, finding, last)


def _too_few_passes(planned: Planned, finding: Finding) -> str | None:
    """Say so if the known failing value was served, but less often than the plan asked for."""
    if not (known := planned.problem.known):
        return None
    row = next((row for row in finding.tested if row.value == planned.value(known.value) and row.passes), None)
    passes = known.boots * (1 if planned.problem.accumulates else known.passes)
    if row is None or (row.passing_boots >= known.boots and row.passes >= passes):
        return None
    return f"the request passed {row.passes} of {passes} times needed, on {row.passing_boots} of {known.boots} boots"


def _lost_drafting(runner: Runner, variant: int, finding: Finding, last: Finding | None) -> str | None:
    """Say how drafting has collapsed at the value farthest on the failing side, or return None if it has not."""
    scenario = runner.job.scenario
    passes = [a for a in runner.state.evidence[variant] if a.outcome.status == Status.PASS and not a.step.span]
    farthest = min if last and last.small_values_fail else max
    step = farthest((attempt.step for attempt in passes), key=lambda step: step.position)
    saved = SavedProbe(position=step.position, value=step.value, seed=step.seed)
    server = axes.point_at(scenario, finding.variant | saved.settings(finding.axis)).server
    before = _counts_before(last)
    if not server.draft:
        had_draft = last and "--speculative-config" in (last.launch or "")
        return drafting.SWITCHED_OFF if had_draft else None
    counts = counts_of([attempt for attempt in passes if attempt.step.position == step.position])
    if not counts:
        return drafting.NO_COUNTERS if before else None
    if not drafting.can_tell(counts):
        saved = drafting.longer(saved, finding)
        probe = saved, axes.point_at(scenario, finding.variant | saved.settings(finding.axis))
        outcome = sequences.send(runner, sequences.ProbeSequence("drafting", variant, [probe], fresh=False))[-1].outcome
        if outcome.status != Status.PASS:
            why = one_line(outcome.failure) if outcome.failure else outcome.detail
            return f"a request for {drafting.GAUGE_TOKENS} tokens, to measure drafting, was not served: {why}"
        counts = outcome.counted
    # A method that drafts only now and then cannot be held to the last run's mean.
    return drafting.collapse(before if always_drafts(server.draft) else {}, counts, server)


def _counts_before(last: Finding | None) -> Counts:
    """Return what the counters would be for one long probe of the last run, or nothing if it measured no drafts."""
    lengths = [row.measures.acceptance_length for row in last.tested if row.measures.acceptance_length] if last else []
    if not lengths:
        return {}
    tokens = drafting.GAUGE_TOKENS
    drafts = tokens / min(lengths)
    return {"generated": tokens, "drafts": drafts, "drafted": drafts, "accepted": tokens - drafts}
