"""An engine for the stand-in that prints all it knows, in each form that vLLM and its libraries print things.

It fails where VLLM_ECHO_FAILS is true, an expression over prompt, body and text. Its error quotes all of that too: a
request from its second line on, or with VLLM_ECHO_AT_ONCE from its first.
"""

import json
from urllib.parse import quote


def forms(value):
    """A value whole, escaped in three ways, and shortened as pydantic does."""
    shortened = f"{value[:25]}...{value[-24:]}" if len(value) > 50 else value
    return f"{value} {value!r} {json.dumps(value)} {quote(value, safe='')} input_value='{shortened}'"


class Engine:
    def __init__(self, vllm):
        self.vllm = vllm
        self.host, self.ipv4, self.ipv6 = (vllm.env[f"STANDIN_{name}"] for name in ("HOST", "IPV4", "IPV6"))
        self.given = {name: vllm.env.get(name, "") for name in vllm.env["STANDIN_ECHOED"].split()}
        self.vllm.say(
            "APIServer", "INFO", f"non-default args: { ({name: [value] for name, value in vllm.flags.items()}) }"
        )
        self.vllm.say("APIServer", "INFO", f"Started with {vllm.argv}")
        for level in ("DEBUG", "INFO", "WARNING", "ERROR"):
            self.vllm.say("EngineCore", level, f"Environment: {self.given} {self.settings()} {self.places()}")
        self.bare(f"+ exec env {self.settings()}")
        self.bare(f"{self.host}:41:41 [0] NCCL INFO Bootstrap: Using eth0:{self.ipv4}<0>")

    def bare(self, text):
        self.vllm.host.write(2, f"{text}\n".encode())

    def settings(self):
        values = [*self.given.values(), *(value for value in self.vllm.flags.values() if isinstance(value, str))]
        return " ".join(map(forms, values))

    def places(self):
        addresses = f"tcp://{self.ipv4}:29500 [{self.ipv6}]:4000 {self.ipv6}"
        return f"{addresses} on host {self.host} {self.vllm.env['HOME']}/.cache/vllm"

    def step(self, prompt, body):
        text = json.dumps(body)
        self.log_request(body)
        if eval(self.vllm.env["VLLM_ECHO_FAILS"], {"prompt": prompt, "body": body, "text": text}):
            self.bare(f"{self.host}:41:41 [0] transport/net.cc:9 NCCL WARN socket closed by {self.ipv4}<4000>")
            self.execute(f"{self.settings()} {self.places()}", body)

    def log_request(self, body):
        said = [message["content"] for message in body.get("messages", ())]
        self.vllm.say("APIServer", "INFO", f"Received request chatcmpl-{body.get('request_id')}: prompt: {said!r}")
        self.vllm.say("APIServer", "DEBUG", f"Request chatcmpl-1 details: prompt: {said!r}")
        self.vllm.say("APIServer", "INFO", f"Generated response chatcmpl-1: output: {said!r}")
        for each in said:
            self.vllm.say("APIServer", "WARNING", f"Failed to apply the template: {each}")
            self.vllm.say("APIServer", "ERROR", each)
            self.bare(each)
        self.vllm.say("APIServer", "WARNING", f"The following fields were present in the request but ignored: {body}")
        self.bare(f'INFO:     {self.ipv4}:50312 - "POST /v1/chat/completions?user={body.get("user")} HTTP/1.1" 200 OK')

    def execute(self, known, body):
        said = "\n".join(message["content"] for message in body.get("messages", ()))
        said = said if self.vllm.env.get("VLLM_ECHO_AT_ONCE") else f"\n{said}"
        raise (
            ValueError(f"invalid value: {said} {body}") if said.strip() else KeyError(f"cannot find the block: {known}")
        )
