"""The check that enough of a draft's tokens are accepted."""

from harness.scenario.section import Section
from harness.scenario.values import Share
from harness.standalone.replayer.replay import SHORT, Data, TroubleError
from harness.traffic.checks.check import OutputCheck, Setting
from harness.traffic.parts import Judge


def judge_acceptance(grown: Data, wanted: Data) -> str | None:
    """Say if the share of accepted draft tokens is under the `floor`. `grown` has the growth of vLLM's counters."""
    fewest = 8  # tokens, from which a share can be measured
    if "drafted" not in grown or grown.get("generated", 0) - grown.get("first_tokens", 0) < fewest:
        raise TroubleError(SHORT, "acceptance cannot be measured: it needs vLLM's counters, and more output tokens")
    if not grown["drafted"] and wanted["always_drafts"]:
        return "nothing was drafted"
    if grown["drafted"] < fewest:
        raise TroubleError(SHORT, f"only {grown['drafted']:.0f} tokens were drafted, too few to measure acceptance")
    if (rate := grown["accepted"] / grown["drafted"]) < wanted["floor"]:
        return f"draft acceptance is {rate:.1%}, under the floor of {wanted['floor']:.1%}"
    return None


class Acceptance(OutputCheck):
    name, kind = "min_acceptance", "low-acceptance"
    needs_prose = needs_draft = a_weak_model_fails = True
    reads_text = False

    class Settings(Section):
        min_acceptance: Share | None = None
        """Fail if a smaller share of the drafted tokens is accepted, such as `0.3` or `30%`."""

    def for_counters(self, setting: Setting) -> Judge | None:
        wanted = {"floor": setting.checks.min_acceptance, "always_drafts": setting.always_drafts}
        return Judge(judge_acceptance, wanted, self.kind) if setting.has_draft else None


CHECK = Acceptance()
