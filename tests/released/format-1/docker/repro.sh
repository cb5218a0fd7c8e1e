#!/usr/bin/env bash
# [Bug]: Engine dies with IndexError in forward_static from prompt_tokens 113 (model)
# Boundary: prompt_tokens 112 passes and 113 fails (confirmed).
#
# Needs Docker and python3.
# Exit status: 1 it reproduced, 0 it did not, 125 it could not be tested.
set -u
say() { printf '%s\n' "$*"; }
command -v python3 >/dev/null || { say "python3 is missing"; exit 125; }
[ -n "${MY_TOKEN:-}" ] || { say "set MY_TOKEN; its value is not in this file"; exit 125; }
PORT=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
export URL=http://127.0.0.1:$PORT
WORK=$(mktemp -d) STARTS=0 SERVER=
NAME=repro-$$-$PORT

stop() {
  [ -n "$SERVER" ] || return 0
  docker rm --force "$NAME" >/dev/null 2>&1
  { kill -KILL -- "-$SERVER"; wait "$SERVER"; } 2>/dev/null
  SERVER= STARTS=$((STARTS + 1))
}
trap stop EXIT
trap 'exit 130' INT TERM HUP

start() {
  LOG=$WORK/server-$STARTS.log
  say "starting the server; its log is $LOG"
  set -m  # a process group of its own, so that its workers can be stopped with it
  "$@" </dev/null >"$LOG" 2>&1 &
  SERVER=$! SECONDS=0
  set +m
  until healthy; do
    kill -0 "$SERVER" 2>/dev/null || { say "the server died at boot"; return 1; }
    [ $SECONDS -lt 1200 ] || { say "the server did not come up"; return 1; }
    sleep 0.3
  done
}

healthy() {
  python3 -c 'import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(os.environ["URL"] + "/health", timeout=5)' 2>/dev/null
}

send() {
  printf '%s: ' "$2"
  python3 - "$1" <<'END_OF_CLIENT'
import json, os, socket, sys, uuid, urllib.error, urllib.request
import random
_HEAD = 16
_BODY_PERIOD = 4099

def prompt(length, seed, tokens):
    head = random.Random(seed).choices(tokens, k=min(length, _HEAD))
    rest = length - len(head)
    body = random.Random(0).choices(tokens, k=_BODY_PERIOD) * (rest // _BODY_PERIOD + 1)
    return head + body[len(body) - rest:]

FAILED, SILENT, REFUSED = 10, 11, 12  # exit statuses
TOKENS = [84, 104, 101, 32, 107, 101, 101, 112, 101, 114, 32, 111, 102, 32, 97, 32, 115, 109, 97, 108, 108, 32, 108, 105, 103, 104, 116, 104, 111, 117, 115, 101, 32, 119, 114, 111, 116, 101, 32, 100, 111, 119, 110, 32, 116, 104, 101, 32, 119, 101, 97, 116, 104, 101, 114, 32, 101, 118, 101, 114, 121, 32, 104, 111, 117, 114, 58, 32, 119, 105, 110, 100, 32, 102, 114, 111, 109, 32, 116, 104, 101, 32, 119, 101, 115, 116, 44, 32, 108, 105, 103, 104, 116, 32, 114, 97, 105, 110, 32, 98, 101, 102, 111, 114, 101, 32, 110, 111, 111, 110, 44, 32, 97, 110, 100, 32, 97, 32, 99, 97, 108, 109, 32, 115, 101, 97, 32, 98, 121, 32, 101, 118, 101, 110, 105, 110, 103, 46, 32, 83, 104, 105, 112, 115, 32, 112, 97, 115, 115, 101, 100, 32, 119, 105, 116, 104, 32, 99, 111, 97, 108, 44, 32, 103, 114, 97, 105, 110, 32, 111, 114, 32, 116, 105, 109, 98, 101, 114, 44, 32, 97, 110, 100, 32, 115, 104, 101, 32, 99, 111, 117, 110, 116, 101, 100, 32, 101, 97, 99, 104, 32, 111, 102, 32, 116, 104, 101, 109, 46, 32, 73, 110, 32, 119, 105, 110, 116, 101, 114, 32, 116, 104, 101, 32, 110, 105, 103, 104, 116, 115, 32, 119, 101, 114, 101, 32, 108, 111, 110, 103, 44, 32, 115, 111, 32, 115, 104, 101, 32, 109, 101, 110, 100, 101, 100, 32, 110, 101, 116, 115, 44, 32, 98, 97, 107, 101, 100, 32, 98, 114, 101, 97, 100, 32, 97, 110, 100, 32, 114, 101, 97, 100, 32, 97, 98, 111, 117, 116, 32, 100, 105, 115, 116, 97, 110, 116, 32, 114, 105, 118, 101, 114, 115, 46]
# For each side: the requests that come first, the request itself, and how often to send it.
SIDES = {
    "failing": ([], {'seed': 5, 'length': 113, 'messages': None, 'body': {'max_tokens': 64, 'ignore_eos': True, 'stream': True, 'stream_options': {'include_usage': True, 'continuous_usage_stats': True}, 'temperature': 0.0}}, 2),
    "passing": ([], {'seed': 4, 'length': 112, 'messages': None, 'body': {'max_tokens': 64, 'ignore_eos': True, 'stream': True, 'stream_options': {'include_usage': True, 'continuous_usage_stats': True}, 'temperature': 0.0}}, 2),
}

def end(status, reason):
    print("refused:" if status == REFUSED else "FAILED:", reason)
    sys.exit(status)

def call(route, body=None):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ.get("VLLM_API_KEY", "none")}
    request = urllib.request.Request(os.environ["URL"] + "/v1" + route, body and json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)

def send(request):
    body = {"model": MODEL, "cache_salt": uuid.uuid4().hex, **request["body"]}
    if request["messages"]:
        route, body["messages"] = "/chat/completions", request["messages"]
    else:
        route, body["prompt"] = "/completions", prompt(request["length"], "%d/0" % request["seed"], TOKENS)
    try:
        events = [json.loads(line[5:]) for line in call(route, body) if line.startswith(b"data: {")]
    except urllib.error.HTTPError as error:
        end(REFUSED if error.code < 500 else FAILED, "HTTP %d: %s" % (error.code, error.read().decode()))
    except socket.timeout:
        end(SILENT, "no answer in 120 s")
    except Exception as error:
        end(FAILED, "no answer: %r" % error)
    if not events or "error" in events[-1] or events[-1].get("choices"):
        refused = events and events[-1].get("error", {}).get("code", 500) < 500
        end(REFUSED if refused else FAILED, "the stream ended with %s" % json.dumps(events[-1:]))
    if body["ignore_eos"] and events[-1]["usage"]["completion_tokens"] < body["max_tokens"]:
        end(REFUSED, "the output was cut short")

try:
    MODEL = json.load(call("/models"))["data"][0]["id"]
except Exception as error:
    end(REFUSED, "no server answers: %r" % error)
earlier, last, times = SIDES[sys.argv[1]]
for request in earlier + [last] * times:
    send(request)
print("served")
END_OF_CLIENT
}

untested() { tail -n 20 "$LOG"; say "Could not be tested: $1"; exit 125; }
failed() {
  local telltale='index out of range in self'
  for _ in 1 2 3 4 5 6 7 8; do grep -qaF -- "$telltale" "$LOG" || sleep 1; done
  grep -aF -m 1 -B 4 -- "$telltale" "$LOG" || untested "it failed, but its log lacks \"$telltale\"."
  say "Reproduced."
  exit 1
}

start docker run \
  --name "${NAME}" \
  --ipc host \
  -p 127.0.0.1:"${PORT}":"${PORT}" \
  --init \
  -v /tmp/crashladder-saved/hf/hub:/root/.cache/huggingface/hub \
  -e STANDIN_FAULTS='[{"when": "prompt >= 113"}]' \
  -e MY_TOKEN="${MY_TOKEN}" \
  -e HF_TOKEN \
  -e VLLM_NO_USAGE_STATS=1 \
  -e DO_NOT_TRACK=1 \
  --entrypoint vllm planted serve tiny/model \
  --host 0.0.0.0 \
  --port "${PORT}" ||
  untested "the server that should work does not start."
send passing 'prompt_tokens 112' || untested "the request that should pass does not."

send failing 'prompt_tokens 113'
status=$?
case $status in 0) ;; 10 | 11) failed $status ;; *) untested "the request was not exercised." ;; esac
say "Not reproduced."
