"""An engine for the stand-in that prints all it knows, in each form that vLLM and its libraries print things.

It fails where VLLM_ECHO_FAILS is true, an expression over prompt, body and text. Its error quotes all of that too: a
request from its second line on, or with VLLM_ECHO_AT_ONCE from its first.
"""

import json
import os
import sys
from urllib.parse import quote

from __main__ import FLAGS, say

HOST, IPV4, IPV6 = (os.environ[f"STANDIN_{name}"] for name in ("HOST", "IPV4", "IPV6"))
GIVEN = {name: os.environ.get(name, "") for name in os.environ["STANDIN_ECHOED"].split()}


def bare(text):
    os.write(2, f"{text}\n".encode())


def forms(value):
    """A value whole, escaped in three ways, and shortened as pydantic does."""
    shortened = f"{value[:25]}...{value[-24:]}" if len(value) > 50 else value
    return f"{value} {value!r} {json.dumps(value)} {quote(value, safe='')} input_value='{shortened}'"


def settings():
    values = [*GIVEN.values(), *(value for value in FLAGS.values() if isinstance(value, str))]
    return " ".join(map(forms, values))


def places():
    return f"tcp://{IPV4}:29500 [{IPV6}]:4000 {IPV6} on host {HOST} {os.environ['HOME']}/.cache/vllm"


class Engine:
    def __init__(self):
        say("APIServer", "INFO", f"non-default args: { ({name: [value] for name, value in FLAGS.items()}) }")
        say("APIServer", "INFO", f"Started with {sys.argv}")
        for level in ("DEBUG", "INFO", "WARNING", "ERROR"):
            say("EngineCore", level, f"Environment: {GIVEN} {settings()} {places()}")
        bare(f"+ exec env {settings()}")
        bare(f"{HOST}:41:41 [0] NCCL INFO Bootstrap: Using eth0:{IPV4}<0>")

    def step(self, prompt, body):
        text = json.dumps(body)
        self.log_request(body)
        if eval(os.environ["VLLM_ECHO_FAILS"], {"prompt": prompt, "body": body, "text": text}):
            bare(f"{HOST}:41:41 [0] transport/net.cc:9 NCCL WARN socket closed by {IPV4}<4000>")
            self.execute(f"{settings()} {places()}", body)

    def log_request(self, body):
        said = [message["content"] for message in body.get("messages", ())]
        say("APIServer", "INFO", f"Received request chatcmpl-{body.get('request_id')}: prompt: {said!r}")
        say("APIServer", "DEBUG", f"Request chatcmpl-1 details: prompt: {said!r}")
        say("APIServer", "INFO", f"Generated response chatcmpl-1: output: {said!r}")
        for each in said:
            say("APIServer", "WARNING", f"Failed to apply the template: {each}")
            say("APIServer", "ERROR", each)
            bare(each)
        say("APIServer", "WARNING", f"The following fields were present in the request but ignored: {body}")
        bare(f'INFO:     {IPV4}:50312 - "POST /v1/chat/completions?user={body.get("user")} HTTP/1.1" 200 OK')

    def execute(self, known, body):
        said = "\n".join(message["content"] for message in body.get("messages", ()))
        said = said if os.environ.get("VLLM_ECHO_AT_ONCE") else f"\n{said}"
        raise (
            ValueError(f"invalid value: {said} {body}") if said.strip() else KeyError(f"cannot find the block: {known}")
        )
