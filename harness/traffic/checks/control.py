"""The check against a control: the same server without speculation, whose output must be the same."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from harness.scenario.section import Section
from harness.scenario.values import Switch
from harness.standalone.replayer.replay import SHORT, Data, Reply, TroubleError
from harness.traffic.checks.check import OutputCheck, Setting
from harness.traffic.parts import Generated, Judge

_ALTERNATIVES = 5  # how many of the likeliest tokens the control reports at each position


def judge_against_control(reply: Reply, reference: Data) -> str | None:
    """Say where the output's tokens part from the control's, unless that is at a near tie.

    For each request, `reference` has the `tokens` on which two runs of the control agree, and the `ties` at each.
    """
    if reply.name not in reference:
        return None
    if not reply.token_ids:
        raise TroubleError(SHORT, "the server returns no token ids, so its output cannot be compared")
    tokens, ties = reference[reply.name]["tokens"], reference[reply.name]["ties"]
    for place, given in enumerate(reply.token_ids[: len(tokens)]):
        if given == tokens[place]:
            continue
        if given in ties[place]:
            break  # rounding can decide a near tie either way, and the tokens after it may then differ too
        return f"output token {place + 1} is {given}, where the control without speculation has {tokens[place]}"
    return None


class Control(OutputCheck):
    name, kind = "control", "differs-from-control"
    needs_draft = True

    class Settings(Section):
        control: Switch = False
        """Fail if the output differs from that of the same server without speculation."""
        tie_margin: Annotated[float, Field(ge=0, le=3)] = 0.5  # bfloat16 logits differ by about 0.2
        """How far below the control's best token, in log-probability, another still counts as a tie."""

    def mistake(self, setting: Setting) -> str | None:
        if any(workload.duration for _, workload in setting.sending):
            return "a control must get the same requests, so give their number and no duration"
        are_greedy = {each.extra_body.get("temperature", each.temperature) == 0 for each in setting.fully_read}
        # There must be at least one such request, and all of them must be at 0.
        return None if are_greedy == {True} else "a control needs crashladder's own requests, at temperature 0"

    def for_generated(self, part: Generated, setting: Setting) -> Generated:
        """Ask for token ids, and compare them. Without a reference the probe is the control, which gives scores too."""
        body = part.body | {"return_token_ids": True}
        if setting.reference is not None:
            return replace(part, body=body).judged_by(Judge(judge_against_control, dict(setting.reference), self.kind))
        is_chat = part.api.takes == "messages"
        scores: Data = {"logprobs": True, "top_logprobs": _ALTERNATIVES} if is_chat else {"logprobs": _ALTERNATIVES}
        return replace(part, body=body | scores | {"return_tokens_as_token_ids": True}, judges=())


CHECK = Control()
