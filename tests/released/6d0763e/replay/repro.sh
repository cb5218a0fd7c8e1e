#!/usr/bin/env bash
# [Bug]: Engine dies with IndexError: index out of range in self in forward_static (model)
# Always fails: every try (confirmed).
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
    "failing": ([{'route': '/v1/completions', 'body': {'prompt': 'request 4', 'max_tokens': 2, 'cache_salt': 'repro'}, 'length': None}], 2),
}
def end(status, reason):
    print("refused:" if status == REFUSED else "FAILED:", reason, flush=True)
    os._exit(status)
def post(route, body=None, timeout=121, read=lambda reply: reply.read().decode()):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ.get("VLLM_API_KEY", "none")}
    request = urllib.request.Request(os.environ["URL"] + route, body and json.dumps({"model": MODEL, **body}).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout) as reply: return read(reply)
def send(route, body, length, **how):
    body = dict(body, cache_salt=uuid.uuid4().hex + str(body["cache_salt"])) if "cache_salt" in body else body
    reply, seen = concurrent.futures.ThreadPoolExecutor().submit(post, route, body, 121 if body.get("stream") else None), []
    while not body.get("stream") and not concurrent.futures.wait([reply], 121).done:  # only the counters show progress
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
  STANDIN_FAULTS='[{"when": "'"'"'request 4'"'"' in text"}]' \
  VLLM_TARGET_DEVICE=cpu \
  VLLM_NO_USAGE_STATS=1 \
  DO_NOT_TRACK=1 \
  "${VLLM}" tiny/model \
  --host 127.0.0.1 \
  --port "${PORT}" ||
  untested "the server does not start."
send failing 'the request'
status=$?
case $status in 0) ;; 10 | 11) failed $status ;; *) untested "the request was not exercised." ;; esac
say "Not reproduced."
