#!/usr/bin/env bash
# [Bug]: Engine dies with IndexError: index out of range in self in forward_static from prompt_tokens 113 (model)
# Boundary: prompt_tokens 112 passes and 113 fails (confirmed).
#
# Needs vLLM (set VLLM to choose the program) and python3.
# Exit status: 1 it reproduced, 0 it did not, 125 it could not be tested.
set -u
say() { printf '%s\n' "$*"; }
command -v python3 >/dev/null || { say "python3 is missing"; exit 125; }
PORT=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
export URL=http://127.0.0.1:$PORT
WORK=$(mktemp -d) STARTS=0 SERVER=
if [ -n "${VLLM:-}" ]; then VLLM=$(command -v "$VLLM"); else VLLM=$(command -v standin || command -v standin); fi
[ -x "$VLLM" ] || { say "vLLM was not found; set VLLM"; exit 125; }
PATH=$(dirname "$VLLM"):$PATH

stop() {
  [ -n "$SERVER" ] || return 0
  kill -TERM -- "-$SERVER" 2>/dev/null
  for _ in $(seq 50); do kill -0 "$SERVER" 2>/dev/null && sleep 0.1; done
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
import concurrent.futures, json, os, random, re, socket, sys, time, urllib.error, urllib.request, uuid
FAILED, SILENT, REFUSED = 10, 11, 12  # exit statuses
SIDES = {  # for each side: its requests in order, and how often to send the last
    "failing": ([{'route': '/v1/completions', 'body': {'cache_salt': 'repro', 'max_tokens': 64, 'ignore_eos': True, 'stream': True, 'stream_options': {'include_usage': True, 'continuous_usage_stats': True}, 'temperature': 0.0}, 'length': 113, 'builder': 0, 'given': {'length': 113, 'seed': '8/0'}, 'key': 'prompt'}], 2),
    "passing": ([{'route': '/v1/completions', 'body': {'cache_salt': 'repro', 'max_tokens': 64, 'ignore_eos': True, 'stream': True, 'stream_options': {'include_usage': True, 'continuous_usage_stats': True}, 'temperature': 0.0}, 'length': 112, 'builder': 0, 'given': {'length': 112, 'seed': '6/0'}, 'key': 'prompt'}], 2),
}
def prompt_0(length, seed):
    ids = [84, 104, 101, 32, 107, 101, 101, 112, 101, 114, 32, 111, 102, 32, 97, 32, 115, 109, 97, 108, 108, 32, 108, 105, 103, 104, 116, 104, 111, 117, 115, 101, 32, 119, 114, 111, 116, 101, 32, 100, 111, 119, 110, 32, 116, 104, 101, 32, 119, 101, 97, 116, 104, 101, 114, 32, 101, 118, 101, 114, 121, 32, 104, 111, 117, 114, 58, 32, 119, 105, 110, 100, 32, 102, 114, 111, 109, 32, 116, 104, 101, 32, 119, 101, 115, 116, 44, 32, 108, 105, 103, 104, 116, 32, 114, 97, 105, 110, 32, 98, 101, 102, 111, 114, 101, 32, 110, 111, 111, 110, 44, 32, 97, 110, 100, 32, 97, 32, 99, 97, 108, 109, 32, 115, 101, 97, 32, 98, 121, 32, 101, 118, 101, 110, 105, 110, 103, 46, 32, 83, 104, 105, 112, 115, 32, 112, 97, 115, 115, 101, 100, 32, 119, 105, 116, 104, 32, 99, 111, 97, 108, 44, 32, 103, 114, 97, 105, 110, 32, 111, 114, 32, 116, 105, 109, 98, 101, 114, 44, 32, 97, 110, 100, 32, 115, 104, 101, 32, 99, 111, 117, 110, 116, 101, 100, 32, 101, 97, 99, 104, 32, 111, 102, 32, 116, 104, 101, 109, 46, 32, 73, 110, 32, 119, 105, 110, 116, 101, 114, 32, 116, 104, 101, 32, 110, 105, 103, 104, 116, 115, 32, 119, 101, 114, 101, 32, 108, 111, 110, 103, 44, 32, 115, 111, 32, 115, 104, 101, 32, 109, 101, 110, 100, 101, 100, 32, 110, 101, 116, 115, 44, 32, 98, 97, 107, 101, 100, 32, 98, 114, 101, 97, 100, 32, 97, 110, 100, 32, 114, 101, 97, 100, 32, 97, 98, 111, 117, 116, 32, 100, 105, 115, 116, 97, 110, 116, 32, 114, 105, 118, 101, 114, 115, 46]
    prompt = (random.Random(0).choices(ids, k=4099) * (length // 4099 + 1))[-length:][:length]
    prompt[:16] = random.Random(seed).choices(ids, k=min(length, 16))
    return prompt
def end(status, reason):
    print("refused:" if status == REFUSED else "FAILED:", reason, flush=True)
    os._exit(status)
def post(route, body=None, timeout=120, read=lambda reply: reply.read().decode()):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ.get("VLLM_API_KEY", "none")}
    request = urllib.request.Request(os.environ["URL"] + route, body and json.dumps({"model": MODEL, **body}).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout) as reply: return read(reply)
def send(route, body, length, **how):
    body = dict(body, cache_salt=uuid.uuid4().hex + str(body["cache_salt"])) if "cache_salt" in body else body
    reply, seen = concurrent.futures.ThreadPoolExecutor().submit(post, route, body, 120 if body.get("stream") else None), []
    while not body.get("stream") and not concurrent.futures.wait([reply], 120).done:  # only the counters show progress
        seen, before = re.findall(r"(?m)^vllm:(?:\w+_tokens_total|kv_cache_usage_perc)\b.*", post("/metrics")), seen
        if seen == before: raise socket.timeout
    events = list(map(json.loads, re.findall(r"(?m)^data: (\{.*)", reply.result()) if body.get("stream") else [reply.result()]))
    for error in filter(None, (event.get("error") for event in events)):
        end(REFUSED if isinstance(error, dict) and error.get("code") in range(500) else FAILED, "the reply has the error %s" % error)
    endings = {choice.get("finish_reason") for event in events for choice in event.get("choices") or ()} - {None}
    if not events or endings & {"abort", "error"} or (route.endswith("completions") and not endings):
        end(FAILED, "the reply ended with %s" % json.dumps(events[-1:]))
    usage, wanted = events[-1].get("usage") or {}, (body.get("ignore_eos") or "length" in endings) and body.get("max_tokens") or 0
    if length not in (None, usage.get("prompt_tokens")) or (usage.get("completion_tokens") or wanted) < wanted:
        end(REFUSED, "the prompt or the output was cut short: %s" % usage)
requests, times = SIDES[sys.argv[1]]
try:
    MODEL = json.loads(post("/v1/models"))["data"][0]["id"]
    for each in (each for each in requests if "builder" in each):
        each["body"][each["key"]] = globals()["prompt_%d" % each["builder"]](**each["given"])
except Exception as error:
    end(REFUSED, "no server answers, or the prompt cannot be built: %r" % error)
try:
    for each in requests[:-1] + requests[-1:] * times: send(**each)
except urllib.error.HTTPError as error:
    end(REFUSED if error.code < 500 else FAILED, "HTTP %d: %s" % (error.code, error.read().decode()))
except Exception as error:
    end(SILENT if isinstance(error, socket.timeout) else FAILED, "no answer: %r" % error)
print("served")
END_OF_CLIENT
}

untested() { tail -n 20 "$LOG"; say "Could not be tested: $1"; exit 125; }
failed() {
  local marker='index out of range in self'
  for _ in 1 2 3 4 5 6 7 8; do grep -qaF -- "$marker" "$LOG" || sleep 1; done
  grep -aF -m 1 -B 4 -- "$marker" "$LOG" || untested "it failed, but its log lacks \"$marker\"."
  say "Reproduced."
  exit 1
}

start env \
  STANDIN_FAULTS='[{"when": "prompt >= 113 and '"'"'CURED'"'"' not in env"}]' \
  VLLM_TARGET_DEVICE=cpu \
  VLLM_NO_USAGE_STATS=1 \
  DO_NOT_TRACK=1 \
  "${VLLM}" tiny/model \
  --host 127.0.0.1 \
  --port "${PORT}" ||
  untested "the server that should work does not start."
send passing 'prompt_tokens 112' || untested "the request that should pass does not."

send failing 'prompt_tokens 113'
status=$?
case $status in 0) ;; 10 | 11) failed $status ;; *) untested "the request was not exercised." ;; esac
say "Not reproduced."
