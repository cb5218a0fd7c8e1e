"""The check that a workload's script ends with status 0."""

from harness.scenario.section import Section
from harness.scenario.values import Switch
from harness.standalone.replayer.replay import Reply
from harness.traffic.checks.check import OutputCheck, Setting
from harness.traffic.parts import Judge, Script


def judge_exit_status(printed: Reply, _: None) -> str | None:
    """Say if a script has failed."""
    return f"the script ended with status {printed.exit_status}" if printed.exit_status else None


class ScriptPasses(OutputCheck):
    name, kind = "script", "script-failed"
    reads_text = False

    class Settings(Section):
        script: Switch = False
        """Fail if `workload.script` ends with a status other than 0."""

    def mistake(self, setting: Setting) -> str | None:
        has_script = any(workload.script for _, workload in setting.sending)
        return None if has_script else "there is no workload.script to check"

    def for_script(self, part: Script) -> Script:
        return part.judged_by(Judge(judge_exit_status, kind=self.kind))


CHECK = ScriptPasses()
