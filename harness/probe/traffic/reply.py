"""The server's reply to one request."""

from harness.probe.traffic import Data
from harness.probe.traffic.forms import as_text, count, well_formed
from harness.probe.traffic.trouble import ABORTED, DROPPED, ERROR, SHORT, TroubleError

_TAIL = 200  # characters, which is enough to see a loop


class Reply:
    """One reply, gathered from the events of a stream or from one body."""

    def __init__(self, name: str, prompt_tokens: "int | None", keep: bool) -> None:
        """Start an empty reply. Unless `keep` is true, its output is counted but not stored."""
        self.name, self.prompt_tokens, self.keep = name, prompt_tokens, keep
        self.generated, self.heard = 0, False  # how many tokens have arrived, and whether any output has
        self.wanted = 0  # the most tokens that its request can generate
        self.moves = 0  # how many events have brought something new
        self.tail = ""  # the end of its text, which is always stored
        self.finish: str | None = None
        self.usage: Data | None = None
        self.text, self.content = "", ""  # with and without its reasoning
        self.token_ids: list[int] = []
        self.alternatives: list[dict[str, float]] = []  # for each token, the log-probabilities of the likeliest ones

    def add(self, event: Data) -> bool:
        """Add one event to the reply. Return True if the event carries output from the engine."""
        with well_formed():
            return self._add(event)

    def _add(self, event: Data) -> bool:
        has_output, is_new, before = False, False, (self.finish, self.usage)
        if usage := event.get("usage"):
            self.usage = {name: count(usage.get(name)) for name in ("prompt_tokens", "completion_tokens")}
        if event.get("data"):  # an embedding, which has no tokens to count
            self.heard, self.moves = True, self.moves + 1
            return True
        for choice in event.get("choices") or ():
            self.finish = as_text(choice.get("finish_reason") or "") or self.finish
            message = choice.get("delta") or choice.get("message") or {}
            # A chat stream may open with the role alone, before the engine has generated anything.
            role_only = message.get("role") and not (message.get("content") or message.get("tool_calls"))
            if self.finish not in ("abort", "error") and not ("delta" in choice and role_only):
                has_output = self.heard = True
                is_new |= _carries_something(choice, message)
                if isinstance(text := choice.get("text") or message.get("content"), str) and not choice.get("index"):
                    self.tail = as_text(self.tail + text)[-_TAIL:]
                if self.keep and not choice.get("index"):
                    self._keep_output(choice, message)
        if (counted := (self.usage or {}).get("completion_tokens")) is not None:
            self.generated = max(self.generated, counted)
        elif has_output:
            self.generated += 1
        self.moves += has_output and (is_new or before != (self.finish, self.usage))
        return has_output

    def _keep_output(self, choice: Data, message: Data) -> None:
        """Store the text, token ids and log-probabilities of one choice."""
        content = as_text(choice.get("text") or message.get("content") or "")
        self.content += content
        self.text += as_text(message.get("reasoning") or message.get("reasoning_content") or "") + content
        calls = (call.get("function") or {} for call in message.get("tool_calls") or ())
        self.text += as_text("".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls))
        self.token_ids += map(int, choice.get("token_ids") or ())
        logprobs = choice.get("logprobs") or {}
        listed = [(options or {}).items() for options in logprobs.get("top_logprobs") or ()]
        for entry in logprobs.get("content") or ():
            listed.append([(each["token"], each["logprob"]) for each in entry.get("top_logprobs") or ()])
        self.alternatives += [{as_text(token): float(logprob) for token, logprob in pairs} for pairs in listed]

    def require_ended(self) -> None:
        """Raise TroubleError unless the reply ended normally."""
        if self.finish == "abort":
            raise TroubleError(ABORTED, "the server aborted the request")
        if self.finish == "error":
            raise TroubleError(ERROR, "the request ended with finish_reason error")
        if self.finish is None:
            raise TroubleError(DROPPED, "the stream ended before the request did")

    def require_whole(self, body: Data) -> None:
        """Raise TroubleError unless the server read the whole prompt and generated as much as `body` asks for."""
        if self.usage is None or self.usage["prompt_tokens"] is None:
            raise TroubleError(SHORT, "the reply has no usage, so its length cannot be checked")
        read, wanted = self.usage["prompt_tokens"], body.get("max_tokens", 0)
        if self.prompt_tokens not in (None, read):
            raise TroubleError(SHORT, f"{read} of {self.prompt_tokens} prompt tokens were read")
        generated = self.usage.get("completion_tokens") or 0
        # An end of text is a token too, so no reply that the model ended has none.
        if generated < wanted and (body["ignore_eos"] or self.finish == "length" or not generated):
            raise TroubleError(SHORT, f"{generated} of {wanted} tokens were generated")


def _carries_something(choice: Data, message: Data) -> bool:
    """Return True if a choice has text, tokens or a tool call, and is not an empty chunk."""
    said = (value for name, value in message.items() if name != "role")
    return bool(choice.get("text") or choice.get("token_ids") or any(said))
