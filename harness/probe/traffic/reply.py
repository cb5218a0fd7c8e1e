"""One reply, gathered from its events or from its one body."""

from typing import Any

from harness.probe.traffic.trouble import ABORTED, DROPPED, ERROR, SHORT, TroubleError

Data = dict[str, Any]


class Answer:
    def __init__(self, name: str, prompt_tokens: "int | None", keep: bool) -> None:
        """Without `keep`, its output is only counted."""
        self.name, self.prompt_tokens, self.keep = name, prompt_tokens, keep
        self.generated, self.heard = 0, False
        self.finish: str | None = None
        self.usage: Data | None = None
        self.text, self.content = "", ""  # with and without its reasoning
        self.token_ids: list[int] = []
        self.alternatives: list[dict[str, float]] = []

    def add(self, event: Data) -> bool:
        """Says whether the engine gave anything. A chat stream may open with the role alone, before it has."""
        gave = False
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices") or ():
            self.finish = choice.get("finish_reason") or self.finish
            said = choice.get("delta") or choice.get("message") or {}
            only_the_role = (
                "delta" in choice and said.get("role") and not (said.get("content") or said.get("tool_calls"))
            )
            if self.finish not in ("abort", "error") and not only_the_role:
                gave = self.heard = True
                if self.keep and not choice.get("index"):
                    self.note(choice, said)
        counted = (self.usage or {}).get("completion_tokens")
        self.generated = max(self.generated, counted) if counted is not None else self.generated + gave
        return gave

    def note(self, choice: Data, said: Data) -> None:
        content = choice.get("text") or said.get("content") or ""
        self.content += content
        self.text += (said.get("reasoning") or said.get("reasoning_content") or "") + content
        calls = (call.get("function") or {} for call in said.get("tool_calls") or ())
        self.text += "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
        self.token_ids += choice.get("token_ids") or []
        logprobs = choice.get("logprobs") or {}
        self.alternatives += logprobs.get("top_logprobs") or []
        for entry in logprobs.get("content") or ():
            self.alternatives.append({each["token"]: each["logprob"] for each in entry.get("top_logprobs") or ()})

    def require_ended(self) -> None:
        if self.finish == "abort":
            raise TroubleError(ABORTED, "the server aborted the request")
        if self.finish == "error":
            raise TroubleError(ERROR, "the request ended with finish_reason error")
        if self.finish is None:
            raise TroubleError(DROPPED, "the stream ended before the request did")

    def require_whole(self, body: Data) -> None:
        if self.usage is None:
            raise TroubleError(SHORT, "the reply has no usage, so its length cannot be checked")
        read, generated = self.usage["prompt_tokens"], self.usage["completion_tokens"]
        if self.prompt_tokens not in (None, read):
            raise TroubleError(SHORT, f"{read} of {self.prompt_tokens} prompt tokens were read")
        if generated < body["max_tokens"] and (body["ignore_eos"] or self.finish == "length"):
            raise TroubleError(SHORT, f"{generated} of {body['max_tokens']} tokens were generated")
