#!/usr/bin/env bash
# [Bug]: Output is wrong with output token 4 is 63, where the control without speculation has 105 from prompt_tokens 113 (model, dflash)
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
import concurrent.futures, socket, sys, urllib.error, urllib.request
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from urllib.parse import urlsplit
import asyncio
import contextlib
import io
import itertools
import json
import os
import random
import re
import signal
import time
import uuid
NOT_TEXT = 'this is not UTF-8 or UTF-16 text; unpack it, or save the file as UTF-8'

@contextlib.contextmanager
def text_stream(stream, errors='strict', *, needs_mark=False):
    buffered = io.BufferedReader(stream)
    text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:3 if needs_mark else 4]), errors)
    try:
        yield text
    finally:
        if not stream.closed:
            text.detach().detach()

def decoded(raw):
    try:
        with text_stream(io.BytesIO(raw)) as stream:
            text = stream.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b'\n', 0, error.start) + 1
        raise ValueError(f'{line}: {NOT_TEXT}') from None
    if '\x00' in text:
        line = text.count('\n', 0, text.index('\x00')) + 1
        raise ValueError(f'{line}: {NOT_TEXT}')
    return text

def file_text(name, what, most_mib):
    path = Path(os.path.expanduser(name))
    if path.stat().st_size > most_mib * 2 ** 20:
        raise ValueError(f'{name}: {what} may be at most {most_mib} MiB')
    if not path.is_file():
        raise ValueError(f'{name}: {what} must be an ordinary file')
    try:
        return decoded(path.read_bytes())
    except ValueError as error:
        raise ValueError(f'{name}:{error}') from None

def require_text(data):
    try:
        json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError('this has half of a character, as when an emoji is cut in two') from None

def require_sendable(data):
    require_text(data)
    try:
        json.dumps(data, allow_nan=False)
    except ValueError:
        raise ValueError('JSON has no NaN or Infinity') from None
REJECTED = 'rejected'
SHORT = 'short'
ERROR = 'error'
DROPPED = 'dropped'
ABORTED = 'aborted'
WRONG = 'wrong'
_QUEUE_IS_FULL = ('engine is currently busy', 'prefill token backlog limit')

class TroubleError(Exception):

    def __init__(self, ending, detail, kind='', excerpt=''):
        super().__init__(detail)
        self.ending, self.detail, self.kind, self.excerpt = (ending, detail, kind, excerpt)

def refusal(status, body, label):
    message = body.get('message', body) if isinstance(body, dict) else body
    text = ' '.join(str(message or '').split())[:300]
    is_full = status == 503 and any((words in text for words in _QUEUE_IS_FULL))
    ending = REJECTED if is_full or (isinstance(status, int) and status < 500) else ERROR
    return TroubleError(ending, f'{label}: {text}' if text else label)
MALFORMED = 'the reply does not have the form that the API defines'
_LARGEST_COUNT = 2 ** 40

@contextlib.contextmanager
def well_formed():
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise TroubleError(SHORT, MALFORMED) from None

def as_text(value):
    return str(value.encode('utf-8', 'replace').decode())

def count(value):
    if value is not None and (not (type(value) is int and 0 <= value < _LARGEST_COUNT)):
        raise ValueError(value)
    return value
HEAD = 16
BODY_PERIOD = 4099

def prompt(length, seed, tokens):
    head = random.Random(seed).choices(tokens, k=min(length, HEAD))
    rest = length - len(head)
    body = random.Random(0).choices(tokens, k=BODY_PERIOD) * (rest // BODY_PERIOD + 1)
    return head + body[len(body) - rest:]
_WHO = 'The keeper|A young pilot|The baker|Her brother|An old surveyor|The ferryman|A visitor|The teacher|Our neighbour'
_DID = 'repaired|painted|carried|described|counted|sold|found|measured|borrowed|cleaned|sketched|forgot'
_WHAT = 'the wooden gate|a basket of pears|two heavy nets|the harbour map|a copper lamp|some winter coats|the garden wall'
_WHEN = 'before sunrise|after the storm|on market day|in late autumn|during the fair|at low tide|the next morning'
_WHY = 'because the road was closed|while the town slept|although it was raining|as the bells rang|to please the mayor'
SENTENCE_PARTS = [each.split('|') for each in (_WHO, _DID, _WHAT, _WHEN, _WHY)]
SENTENCES = 1500
_LARGEST_MIB = 128
_CHARACTERS_PER_TOKEN = 12
QUESTION = '\n\nWhat is the secret code?'
CUE = '\nAnswer: The secret code is'

def source_text(name, tokens):
    if name not in ('natural', 'synthetic'):
        return file_text(name, 'a text file', _LARGEST_MIB)[:characters_for(tokens)]
    rng, parts = (random.Random(0), SENTENCE_PARTS)
    prose = ''.join((f" {' '.join(map(rng.choice, parts[:rng.randint(3, 5)]))}." for _ in range(SENTENCES)))
    words = prose.replace('.', '').lower().split()
    return prose if name == 'natural' else ' ' + ' '.join(rng.sample(words, len(words)))

def characters_for(tokens):
    return max(tokens, 4096) * _CHARACTERS_PER_TOKEN

def make_needle(seed):
    code = str(random.Random(seed).randrange(1000, 10000))
    return (code, f'\n\nThe secret code is {code}. Remember it.\n\n')
FIELDS = {'completions': 'prompt', 'chat': 'messages', 'embeddings': 'input'}
_FITTING_ATTEMPTS = 12
_PADS = (' a', ' the', '.')
_TEMPLATE_FIELDS = ('tools', 'chat_template', 'chat_template_kwargs', 'add_generation_prompt', 'add_special_tokens')

def prompt_length(shape, seed, name):
    return random.Random(f'{seed}/{name}/length').randint(*shape['lengths']) if shape['lengths'] else shape['length']

def tail_of(shape):
    question = QUESTION if shape['api'] == 'chat' else QUESTION + CUE
    return str(shape['ask'] + ('' if shape['needle'] is None else question))

class Composer:

    def __init__(self, ask, model, tokens, seed):
        self.ask, self.model, self.tokens, self.seed = (ask, model, tokens, seed)
        self._tokenized = {}
        self.chat_fit = None

    async def opening(self, shape, name, number):
        field = FIELDS[shape['api']]
        if (literal := (shape['messages'] or shape['prompt'])):
            return {field: literal}
        shape, tail = (dict(shape, length=prompt_length(shape, self.seed, name)), tail_of(shape))
        if shape['api'] == 'chat':
            return {field: await self._fit_chat(shape, tail, name, number)}
        if tail not in self._tokenized:
            self._tokenized[tail] = await self._tokenize(tail)
        tail_ids = self._tokenized[tail]
        return {field: await self._content(shape, shape['length'] - len(tail_ids), name, number) + tail_ids}

    async def follow_up(self, shape, name):
        ids = await self._filler(shape, shape['turn_tokens'], f'{self.seed}/{name}', from_top=False)
        return {'role': 'user', 'content': await self._detokenize(ids) + shape['ask']}

    def needle_code(self, shape, name, number):
        return None if shape['needle'] is None else make_needle(self._prefix_seed(shape, name, number))[0]

    def _prefix_seed(self, shape, name, number):
        return f"{self.seed}/shared {number % shape['prefixes']}" if shape['shared'] else f'{self.seed}/{name}'

    async def _fit_chat(self, shape, tail, name, number):
        room, pad = (shape['length'] - await self._chat_length(shape, [{'role': 'user', 'content': tail}]), '')
        for attempt in range(_FITTING_ATTEMPTS):
            text = await self._detokenize(await self._content(shape, room, name, number))
            messages = [{'role': 'user', 'content': text + pad + tail}]
            missing = shape['length'] - await self._chat_length(shape, messages)
            if not missing:
                self.chat_fit = (room, pad)
                return messages
            if attempt < 2:
                room += missing
            elif missing < 0:
                room, pad = (room + missing - 1, '')
            else:
                pad += _PADS[attempt % len(_PADS)] * missing
        raise TroubleError(SHORT, f"no chat prompt of exactly {shape['length']} tokens was found")

    async def _content(self, shape, length, name, number):
        seed = self._prefix_seed(shape, name, number)
        needle = [] if shape['needle'] is None else await self._tokenize(make_needle(seed)[1])
        room = length - len(needle)
        if room < 0:
            raise TroubleError(REJECTED, f"{shape['length']} tokens are too few for the template and the question")
        shared = min(shape['shared'], room) or room
        ids = await self._filler(shape, shared, seed, from_top=not shape['shared'] or number % shape['prefixes'] == 0)
        ids += await self._filler(shape, room - shared, f'{self.seed}/{name}', from_top=False)
        depth = int(room * (shape['needle'] or 0))
        return ids[:depth] + needle + ids[depth:] if needle else ids

    async def _filler(self, shape, length, seed, from_top):
        if not length:
            return []
        if shape['text'] == 'synthetic' and shape['api'] != 'chat':
            return prompt(length, seed, self.tokens)
        is_file = shape['text'] not in ('natural', 'synthetic')
        longest = max(shape['lengths'] or [shape['length'] or 0])
        key = (shape['text'], longest if is_file else 0)
        if key not in self._tokenized:
            self._tokenized[key] = await self._tokenize(source_text(shape['text'], longest))
        if not (pool := self._tokenized[key]):
            raise TroubleError(REJECTED, f"{shape['text']} has no text")
        start = 0 if is_file and from_top else random.Random(seed).randrange(len(pool))
        return (pool * ((start + length) // len(pool) + 1))[start:start + length]

    async def _tokenize(self, text):
        body = {'model': self.model, 'prompt': text, 'add_special_tokens': False}
        reply = await self.ask('/tokenize', body) if text else {'tokens': ()}
        with well_formed():
            return list(map(int, reply['tokens']))

    async def _detokenize(self, ids):
        reply = await self.ask('/detokenize', {'model': self.model, 'tokens': ids}) if ids else {'prompt': ''}
        with well_formed():
            return as_text(reply['prompt'])

    async def _chat_length(self, shape, messages):
        fields = {key: value for key, value in shape['body'].items() if key in _TEMPLATE_FIELDS}
        kwargs = {key: shape['body'][key] for key in ('documents', 'reasoning_effort') if key in shape['body']}
        if 'reasoning_effort' in kwargs:
            kwargs['enable_thinking'] = kwargs['reasoning_effort'] != 'none'
        if kwargs:
            fields['chat_template_kwargs'] = {**kwargs, **fields.get('chat_template_kwargs', {})}
        reply = await self.ask('/tokenize', {'model': self.model, 'messages': messages, **fields})
        with well_formed():
            return count(reply['count']) or 0

class Reply:

    def __init__(self, name, prompt_tokens, keep):
        self.name, self.prompt_tokens, self.keep = (name, prompt_tokens, keep)
        self.generated, self.heard = (0, False)
        self.finish = None
        self.usage = None
        self.text, self.content = ('', '')
        self.token_ids = []
        self.alternatives = []

    def add(self, event):
        with well_formed():
            return self._add(event)

    def _add(self, event):
        has_output = False
        if (usage := event.get('usage')):
            self.usage = {name: count(usage.get(name)) for name in ('prompt_tokens', 'completion_tokens')}
        if event.get('data'):
            self.heard = True
            return True
        for choice in event.get('choices') or ():
            self.finish = as_text(choice.get('finish_reason') or '') or self.finish
            message = choice.get('delta') or choice.get('message') or {}
            role_only = message.get('role') and (not (message.get('content') or message.get('tool_calls')))
            if self.finish not in ('abort', 'error') and (not ('delta' in choice and role_only)):
                has_output = self.heard = True
                if self.keep and (not choice.get('index')):
                    self._keep_output(choice, message)
        if (counted := (self.usage or {}).get('completion_tokens')) is not None:
            self.generated = max(self.generated, counted)
        elif has_output:
            self.generated += 1
        return has_output

    def _keep_output(self, choice, message):
        content = as_text(choice.get('text') or message.get('content') or '')
        self.content += content
        self.text += as_text(message.get('reasoning') or message.get('reasoning_content') or '') + content
        calls = (call.get('function') or {} for call in message.get('tool_calls') or ())
        self.text += as_text(''.join(((call.get('name') or '') + (call.get('arguments') or '') for call in calls)))
        self.token_ids += map(int, choice.get('token_ids') or ())
        logprobs = choice.get('logprobs') or {}
        listed = [(options or {}).items() for options in logprobs.get('top_logprobs') or ()]
        for entry in logprobs.get('content') or ():
            listed.append([(each['token'], each['logprob']) for each in entry.get('top_logprobs') or ()])
        self.alternatives += [{as_text(token): float(logprob) for token, logprob in pairs} for pairs in listed]

    def require_ended(self):
        if self.finish == 'abort':
            raise TroubleError(ABORTED, 'the server aborted the request')
        if self.finish == 'error':
            raise TroubleError(ERROR, 'the request ended with finish_reason error')
        if self.finish is None:
            raise TroubleError(DROPPED, 'the stream ended before the request did')

    def require_whole(self, body):
        if self.usage is None or self.usage['prompt_tokens'] is None:
            raise TroubleError(SHORT, 'the reply has no usage, so its length cannot be checked')
        read, wanted = (self.usage['prompt_tokens'], body.get('max_tokens', 0))
        if self.prompt_tokens not in (None, read):
            raise TroubleError(SHORT, f'{read} of {self.prompt_tokens} prompt tokens were read')
        generated = self.usage.get('completion_tokens') or 0
        if generated < wanted and (body['ignore_eos'] or self.finish == 'length'):
            raise TroubleError(SHORT, f'{generated} of {wanted} tokens were generated')
_LOOP = re.compile('(.{1,16}?)\\1{5,}', re.DOTALL)
_SHORTEST_LOOP = 24
_MIN_TOKENS = 8
_EXCERPT_LENGTH = 600

def _wrong_output(kind, detail, reply):
    return TroubleError(WRONG, detail, kind, f'The output of request {reply.name}:\n{reply.text[:_EXCERPT_LENGTH]}')

def check_needle(reply, code):
    if code not in re.sub('(?<=\\d)[, ](?=\\d)', '', reply.text):
        raise _wrong_output('needle-missed', f'the output lacks the code {code} that the prompt gives', reply)

def is_too_short_to_judge(reply):
    return reply.finish == 'length' and reply.generated < _MIN_TOKENS

def check_degenerate(reply):
    text = reply.text
    if is_too_short_to_judge(reply):
        raise TroubleError(SHORT, f'the check for degenerate output needs at least {_MIN_TOKENS} output tokens')
    loop = _LOOP.match(text[::-1])
    shortest = min(max(_SHORTEST_LOOP, len(text) // 2), len(text))
    if loop and reply.generated >= _MIN_TOKENS and (len(loop[0]) >= shortest):
        raise _wrong_output('degenerate-output', f'the output ends by repeating {loop[1][::-1]!r}', reply)
    if not text.strip() or len(re.findall('[\\ufffd\\x00-\\x08\\x0e-\\x1f]', text)) > len(text) / 4:
        raise _wrong_output('degenerate-output', 'the output is blank, or is not text', reply)

def check_control(reply, reference):
    if not reply.token_ids:
        raise TroubleError(SHORT, 'the server returns no token ids, so its output cannot be compared')
    for place, (given, expected) in enumerate(zip(reply.token_ids, reference['tokens'])):
        if given != expected:
            if given in reference['ties'][place]:
                return
            detail = f'output token {place + 1} is {given}, where the control without speculation has {expected}'
            raise _wrong_output('differs-from-control', detail, reply)

def check_counters(counts, wants, own_requests):
    hits = counts.get('cache_hits', counts.get('old_cache_hits'))
    if wants['shared'] and (hits or 0) < wants['shared'] / 4:
        why = 'the server has no counter for that' if hits is None else 'it may be shorter than a block, or sent once'
        raise TroubleError(SHORT, f'the shared prefix was not seen to hit the prefix cache; {why}')
    if wants['script'] and counts.get('first_tokens', 0) <= own_requests:
        raise TroubleError(SHORT, "the server's counters do not show that the script sent anything")
    if (floor := wants['min_acceptance']) is None:
        return
    if 'drafted' not in counts or counts.get('generated', 0) - counts.get('first_tokens', 0) < _MIN_TOKENS:
        raise TroubleError(SHORT, "acceptance cannot be measured: it needs vLLM's counters, and more output tokens")
    if not counts['drafted'] and wants['always_drafts']:
        raise TroubleError(WRONG, 'nothing was drafted', 'low-acceptance')
    if counts['drafted'] < _MIN_TOKENS:
        raise TroubleError(SHORT, f"only {counts['drafted']:.0f} tokens were drafted, too few to measure acceptance")
    if (rate := (counts['accepted'] / counts['drafted'])) < floor:
        raise TroubleError(WRONG, f'draft acceptance is {rate:.1%}, under the floor of {floor:.1%}', 'low-acceptance')
_LARGEST_REPLAY_MIB = 256

def read_captured(file):
    found = {}
    for number, line in enumerate(file_text(file, 'a replay', _LARGEST_REPLAY_MIB).split('\n'), 1):
        try:
            if line.strip():
                found[number] = _captured_request(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f'{file}:{number}: each line must be one JSON object; {error.msg}') from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f'{file}:{number}: {error}') from None
    if not found:
        raise ValueError(f'{file} has no request in it')
    return found

def _captured_request(record):
    body = record.get('body', record) if isinstance(record, dict) else None
    body = json.loads(body) if isinstance(body, str) else body
    if not isinstance(body, dict):
        raise ValueError("expected a request's body, or an object with `url` and `body`")
    require_sendable(body)
    route = urlsplit(str(record.get('url') or record.get('path') or '')).path
    if not route and (not {'messages', 'prompt'} & set(body)):
        raise ValueError('this request has no `messages`, `prompt` or `url`')
    route = route or ('/v1/chat/completions' if 'messages' in body else '/v1/completions')
    known = re.search('(?:^|/)((?:chat/)?completions|embeddings|responses|messages|score|rerank)/?$', route)
    method = str(record.get('method', 'POST'))
    if not known or method.upper() != 'POST':
        raise ValueError(f'only a POST that runs the model can be replayed, and this is {method!r} for {route}')
    return {'route': f'/v1/{known[1]}', 'body': body}
_OUTPUT_TAIL = 2000

async def run_script(part, server, seed):
    given = {'url': server['url'], 'model': server['model'], 'seed': seed}
    given.update(prompt_tokens=part['shape']['length'], max_tokens=part['shape']['body'].get('max_tokens'))
    given.update(((name, part[name]) for name in ('requests', 'concurrency', 'rate', 'duration')))
    given = {name: '' if value is None else str(value) for name, value in given.items()}
    words = [os.path.expanduser(word) for word in part['script']]
    for name, value in given.items():
        words = [word.replace('{' + name + '}', value) for word in words]
    env = dict(os.environ, OPENAI_BASE_URL=server['url'] + '/v1', OPENAI_API_KEY=server['api_key'] or 'none')
    env.update(((f'CRASHLADDER_{name.upper()}', value) for name, value in given.items()))
    env.update(PATH=os.pathsep.join([*part['path'], env.get('PATH', os.defpath)]), VLLM_NO_USAGE_STATS='1')
    guarding = ('/bin/sh', '-c', 'read pid && { read _; kill -s KILL -- "-$pid"; }')
    with Popen(guarding, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as guard:
        to_guard = guard.stdin.fileno() if guard.stdin else -1
        try:
            return await _run(words, env, lambda: os.write(to_guard, b'%d\n' % os.getpid()))
        finally:
            guard.kill()

async def _run(words, env, before_start):
    how = {'stdin': DEVNULL, 'stdout': PIPE, 'stderr': STDOUT, 'start_new_session': True}
    try:
        process = await asyncio.create_subprocess_exec(*words, env=env, preexec_fn=before_start, **how)
    except OSError as error:
        raise TroubleError(SHORT, f'the script {words[0]} cannot be run: {error.strerror}') from None
    printed = b''
    try:
        while process.stdout and (chunk := (await process.stdout.read(65536))):
            printed = (printed + chunk)[-_OUTPUT_TAIL:]
        return (await process.wait(), printed.decode(errors='replace').strip())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()
_COMPARED = 8
_MAX_IN_FLIGHT = 4096
_LONGEST_OUTPUT = 2 ** 20
_AFTER_HANGING_UP = 0.5
ROUTES = {'completions': '/v1/completions', 'chat': '/v1/chat/completions', 'embeddings': '/v1/embeddings'}
_CANARIES = {'/v1/completions': {'prompt': 'Hello', 'max_tokens': 1, 'temperature': 0}, '/v1/embeddings': {'input': 'Hello'}, '/pooling': {'input': 'Hello'}}

def _most_events(body):

    def given(*names):
        return max((value for name in names if type((value := body.get(name))) is int), default=0)
    prompts = body.get('prompt')
    batch = len(prompts) if isinstance(prompts, list) and prompts and (type(prompts[0]) is not int) else 1
    tokens = given('max_tokens', 'max_completion_tokens', 'max_output_tokens') or _LONGEST_OUTPUT
    return (4 * tokens + 64) * batch * (given('n') or 1)

class Player:

    def __init__(self, transport, server, probe):
        self.transport, self.server, self.probe, self.wants = (transport, server, probe, probe['wants'])
        self.composer = Composer(self._ask, server['model'], server['tokens'], probe['seed'])
        self.salt = uuid.uuid4().hex
        self.in_flight = set()
        self.at_failure = []
        self.outputs = {}
        self.rejected = set()
        self.replayed = set()
        self.unsent = set()
        self.stopped_early = False
        self.sent = self.canaries = self.generated = self.prompt_tokens = 0
        self.asking = self.scripts = 0
        self.stride = 1
        self.started = self.heard_at = time.monotonic()
        self.first_token = None
        self.tasks = set()

    async def run(self):
        self.over = asyncio.get_running_loop().create_future()
        whole = self.spawn(self._play(self.probe['part']))
        whole.add_done_callback(lambda _: None if self.over.done() else self.over.set_result(None))
        try:
            await self.over
        finally:
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)

    def spawn(self, work):

        def ended(task):
            self.tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and (not self.over.done()):
                self.over.set_exception(error)
        self.tasks.add((task := asyncio.ensure_future(work)))
        task.add_done_callback(ended)
        return task

    async def _play(self, part):
        await asyncio.sleep(part['idle'] or 0)
        if 'steps' in part:
            for step in part['steps']:
                await self._play(step)
        elif 'mix' in part:
            await asyncio.gather(*[self.spawn(self._play(each)) for each in part['mix']])
        elif part['script']:
            await self._play_script(part)
        elif part['replay'] or part['captured']:
            await self._play_captured(part)
        else:
            await self._play_generated(part)

    async def _send_paced(self, part, numbers, send):
        rng, due = (random.Random(f"{self.probe['seed']}/{part['name']}"), time.monotonic())
        deadline = due + (part['duration'] or float('inf'))
        slots = asyncio.Semaphore(_MAX_IN_FLIGHT if part['rate'] else part['concurrency'])
        running = set()
        for number in numbers:
            if part['rate']:
                await asyncio.sleep(min(due, deadline) - time.monotonic())
                due += rng.expovariate(part['rate'])
            await slots.acquire()
            if time.monotonic() >= deadline or self.over.done():
                break
            running.add((task := self.spawn(send(number))))
            task.add_done_callback(running.discard)
            task.add_done_callback(lambda _: slots.release())
        await asyncio.gather(*running)

    async def _play_generated(self, part):
        shape = part['shape']
        ready = {n: await self.composer.opening(shape, f"{part['name']}{n}", n) for n in range(part['concurrency'])}

        async def send(number):
            name = f"{part['name']}{number}"
            opening = ready.pop(number, {}) or await self.composer.opening(shape, name, number)
            await self._converse(part, name, number, opening)
        await self._send_paced(part, itertools.count() if part['duration'] else range(part['requests']), send)
        await asyncio.sleep(0 if shape['hang_up_after'] is None else _AFTER_HANGING_UP)

    async def _converse(self, part, name, number, opening):
        shape = part['shape']
        salt = f"{self.salt}-{(number % shape['prefixes'] if shape['shared'] else name)}"
        body = {'model': self.server['model'], 'cache_salt': salt, **shape['body'], **opening}
        code, length = (self.composer.needle_code(shape, name, number), prompt_length(shape, self.probe['seed'], name))
        compared = self.wants['control'] and (not _COMPARED <= number < part['requests'] - _COMPARED)
        keep = bool(code or compared or self.wants['degenerate'] or (shape['turns'] > 1))
        for turn in range(shape['turns']):
            reply = Reply(f'{name}, turn {turn + 1}' if turn else name, None if turn else length, keep)
            if await self._send(ROUTES[shape['api']], body, reply, shape['hang_up_after']):
                if shape['hang_up_after'] is not None:
                    raise TroubleError(SHORT, 'the reply ended before the client could hang up')
                reply.require_whole(body)
                self.stopped_early |= reply.generated < body.get('max_tokens', 0)
                self._check_output(reply, None if turn else code, compared and (not turn))
            if turn + 1 < shape['turns']:
                asked = await self.composer.follow_up(shape, f'{name}/{turn}')
                body = dict(body, messages=[*body['messages'], {'role': 'assistant', 'content': reply.content}, asked])

    def _check_output(self, reply, code, compared):
        reference = self.probe.get('reference')
        if compared and reference is None:
            self.outputs[reply.name] = reply
            return
        self.at_failure = [reply, *self.in_flight]
        if code:
            check_needle(reply, code)
        if self.wants['degenerate']:
            check_degenerate(reply)
        if compared and reference and (reply.name in reference):
            check_control(reply, reference[reply.name])
        self.at_failure = []

    async def _play_captured(self, part):
        captured = part['captured'] or read_captured(part['replay'])
        lines = part['only'] or list(captured)
        if len(lines) < part['concurrency'] and (not (part['duration'] or part['only'])):
            raise TroubleError(SHORT, f"{len(lines)} requests cannot be sent {part['concurrency']} at once")
        tolerated, skipped, rejections = (self.probe.get('tolerated'), self.probe.get('skipped', ()), {})
        left = [line for line in lines if f"{part['name']}line {line}" not in skipped]
        self.unsent.update(left)

        async def send(line):
            self.unsent.discard(line)
            route, body = (captured[line]['route'], dict(captured[line]['body'], model=self.server['model']))
            reply = Reply(f"{part['name']}line {line}", None, self.wants['degenerate'])
            if route.endswith(('completions', 'responses')):
                body['cache_salt'] = self.salt + str(body.get('cache_salt') or '')
            try:
                await self._send(route, body, reply)
            except TroubleError as trouble:
                is_known = reply.name in (tolerated or ()) and trouble.ending in (REJECTED, ERROR)
                if not (is_known or (trouble.ending == REJECTED and tolerated is None)):
                    raise
                rejections[line], self.at_failure = (trouble, [])
                self.rejected.add(reply.name)
            if reply.finish and (not is_too_short_to_judge(reply)):
                self._check_output(reply, code=None, compared=False)
            if not part['duration']:
                self.replayed.add(reply.name)
        await self._send_paced(part, itertools.cycle(left) if part['duration'] else left, send)
        if set(lines) <= set(rejections):
            raise rejections[lines[0]]

    async def _play_script(self, part):
        self.scripts += 1
        status, printed = await run_script(part, self.server, self.probe['seed'])
        self.scripts -= 1
        await self.canary()
        detail = f'the script ended with status {status}'
        if status and self.wants['script_passes']:
            raise TroubleError(WRONG, detail, 'script-failed', printed)
        if status:
            raise TroubleError(SHORT, detail + ': ' + printed.rpartition('\n')[2][-200:])

    async def canary(self):
        self.canaries += 1
        rejections = []
        for route, fields in _CANARIES.items():
            reply = Reply('after the script', None, keep=False)
            try:
                await self._send(route, {'model': self.server['model'], **fields}, reply)
                return
            except TroubleError as trouble:
                if trouble.ending != REJECTED:
                    raise
                rejections.append(trouble)
                self.sent, self.at_failure = (self.sent - 1, [])
        self.canaries -= 1
        raise rejections[0]

    async def _ask(self, route, body):
        self.asking += 1
        try:
            return await self.transport.ask(route, body)
        finally:
            self.asking, self.heard_at = (self.asking - 1, time.monotonic())

    async def _send(self, route, body, reply, hang_up_after=None):
        began, events = (time.monotonic(), self.transport.events(route, body))
        self.sent += 1
        self.heard_at = self.heard_at if self.in_flight else began
        self.in_flight.add(reply)
        left = _most_events(body)
        try:
            async for event in events:
                before, left = (reply.generated, left - 1)
                if left < 0:
                    raise TroubleError(SHORT, 'the stream went on far past the tokens that were asked for')
                if reply.add(event):
                    self.heard_at = time.monotonic()
                    self.first_token = self.first_token or self.heard_at - began
                self.generated += reply.generated - before
                self.stride = max(self.stride, reply.generated - before)
                if hang_up_after is not None and reply.generated >= hang_up_after and (not reply.finish):
                    return False
            if route.endswith('completions'):
                reply.require_ended()
            self.prompt_tokens = (reply.usage or {}).get('prompt_tokens') or self.prompt_tokens
            return True
        except TroubleError:
            self.at_failure = self.at_failure or [reply, *self.in_flight - {reply}]
            raise
        finally:
            self.in_flight.discard(reply)
            await events.aclose()

TOKENS = [84, 104, 101, 32, 107, 101, 101, 112, 101, 114, 32, 111, 102, 32, 97, 32, 115, 109, 97, 108, 108, 32, 108, 105, 103, 104, 116, 104, 111, 117, 115, 101, 32, 119, 114, 111, 116, 101, 32, 100, 111, 119, 110, 32, 116, 104, 101, 32, 119, 101, 97, 116, 104, 101, 114, 32, 101, 118, 101, 114, 121, 32, 104, 111, 117, 114, 58, 32, 119, 105, 110, 100, 32, 102, 114, 111, 109, 32, 116, 104, 101, 32, 119, 101, 115, 116, 44, 32, 108, 105, 103, 104, 116, 32, 114, 97, 105, 110, 32, 98, 101, 102, 111, 114, 101, 32, 110, 111, 111, 110, 44, 32, 97, 110, 100, 32, 97, 32, 99, 97, 108, 109, 32, 115, 101, 97, 32, 98, 121, 32, 101, 118, 101, 110, 105, 110, 103, 46, 32, 83, 104, 105, 112, 115, 32, 112, 97, 115, 115, 101, 100, 32, 119, 105, 116, 104, 32, 99, 111, 97, 108, 44, 32, 103, 114, 97, 105, 110, 32, 111, 114, 32, 116, 105, 109, 98, 101, 114, 44, 32, 97, 110, 100, 32, 115, 104, 101, 32, 99, 111, 117, 110, 116, 101, 100, 32, 101, 97, 99, 104, 32, 111, 102, 32, 116, 104, 101, 109, 46, 32, 73, 110, 32, 119, 105, 110, 116, 101, 114, 32, 116, 104, 101, 32, 110, 105, 103, 104, 116, 115, 32, 119, 101, 114, 101, 32, 108, 111, 110, 103, 44, 32, 115, 111, 32, 115, 104, 101, 32, 109, 101, 110, 100, 101, 100, 32, 110, 101, 116, 115, 44, 32, 98, 97, 107, 101, 100, 32, 98, 114, 101, 97, 100, 32, 97, 110, 100, 32, 114, 101, 97, 100, 32, 97, 98, 111, 117, 116, 32, 100, 105, 115, 116, 97, 110, 116, 32, 114, 105, 118, 101, 114, 115, 46]
COUNTERS = {'vllm:generation_tokens_total': 'generated', 'vllm:time_to_first_token_seconds_sum': 'first_token_seconds', 'vllm:time_to_first_token_seconds_count': 'first_tokens', 'vllm:request_decode_time_seconds_sum': 'decode_seconds', 'vllm:spec_decode_num_drafts_total': 'drafts', 'vllm:spec_decode_num_draft_tokens_total': 'drafted', 'vllm:spec_decode_num_accepted_tokens_total': 'accepted', 'vllm:spec_decode_num_accepted_tokens_per_pos_total': 'accepted_at_', 'vllm:prefix_cache_queries_total': 'cache_queries', 'vllm:prefix_cache_hits_total': 'cache_hits', 'vllm:gpu_prefix_cache_queries_total': 'old_cache_queries', 'vllm:gpu_prefix_cache_hits_total': 'old_cache_hits'}
# For each side: its probes in order, and how often to send the last.
SIDES = {
    "failing": ([{'part': {'requests': 1, 'concurrency': 1, 'duration': None, 'rate': None, 'idle': 0, 'replay': None, 'only': [], 'script': None, 'name': '', 'captured': None, 'path': [], 'shape': {'prompt': None, 'messages': None, 'prefixes': 1, 'turns': 1, 'turn_tokens': 32, 'hang_up_after': None, 'api': 'completions', 'length': 113, 'lengths': None, 'text': 'synthetic', 'ask': '', 'shared': 0, 'needle': None, 'body': {'max_tokens': 64, 'ignore_eos': True, 'stream': True, 'stream_options': {'include_usage': True, 'continuous_usage_stats': True}, 'temperature': 0.0, 'return_token_ids': True}}}, 'seed': 0, 'wants': {'shared': 0, 'always_drafts': True, 'script': False, 'script_passes': False, 'degenerate': False, 'min_acceptance': None, 'control': True}, 'reference': {'0': {'tokens': [78, 111, 32, 105, 100, 101, 97, 46, 32, 48, 32, 49, 32, 50, 32, 51, 32, 52, 32, 53, 32, 54, 32, 55, 32, 56, 32, 57, 32, 49, 48, 32, 49, 49, 32, 49, 50, 32, 49, 51, 32, 49, 52, 32, 49, 53, 32, 49, 54, 32, 49, 55, 32, 49, 56, 32, 49, 57, 32, 50, 48, 32, 50, 49], 'ties': [[78, 79], [111, 112], [32, 33], [105, 106], [100, 101], [101, 102], [97, 98], [46, 47], [32, 33], [48, 49], [32, 33], [49, 50], [32, 33], [50, 51], [32, 33], [51, 52], [32, 33], [52, 53], [32, 33], [53, 54], [32, 33], [54, 55], [32, 33], [55, 56], [32, 33], [56, 57], [32, 33], [57, 58], [32, 33], [49, 50], [48, 49], [32, 33], [49, 50], [49, 50], [32, 33], [49, 50], [50, 51], [32, 33], [49, 50], [51, 52], [32, 33], [49, 50], [52, 53], [32, 33], [49, 50], [53, 54], [32, 33], [49, 50], [54, 55], [32, 33], [49, 50], [55, 56], [32, 33], [49, 50], [56, 57], [32, 33], [49, 50], [57, 58], [32, 33], [50, 51], [48, 49], [32, 33], [50, 51], [49, 50]]}}, 'tolerated': ()}], 2),
    "passing": ([{'part': {'requests': 1, 'concurrency': 1, 'duration': None, 'rate': None, 'idle': 0, 'replay': None, 'only': [], 'script': None, 'name': '', 'captured': None, 'path': [], 'shape': {'prompt': None, 'messages': None, 'prefixes': 1, 'turns': 1, 'turn_tokens': 32, 'hang_up_after': None, 'api': 'completions', 'length': 112, 'lengths': None, 'text': 'synthetic', 'ask': '', 'shared': 0, 'needle': None, 'body': {'max_tokens': 64, 'ignore_eos': True, 'stream': True, 'stream_options': {'include_usage': True, 'continuous_usage_stats': True}, 'temperature': 0.0, 'return_token_ids': True}}}, 'seed': 0, 'wants': {'shared': 0, 'always_drafts': True, 'script': False, 'script_passes': False, 'degenerate': False, 'min_acceptance': None, 'control': True}, 'reference': {'0': {'tokens': [78, 111, 32, 105, 100, 101, 97, 46, 32, 48, 32, 49, 32, 50, 32, 51, 32, 52, 32, 53, 32, 54, 32, 55, 32, 56, 32, 57, 32, 49, 48, 32, 49, 49, 32, 49, 50, 32, 49, 51, 32, 49, 52, 32, 49, 53, 32, 49, 54, 32, 49, 55, 32, 49, 56, 32, 49, 57, 32, 50, 48, 32, 50, 49], 'ties': [[78, 79], [111, 112], [32, 33], [105, 106], [100, 101], [101, 102], [97, 98], [46, 47], [32, 33], [48, 49], [32, 33], [49, 50], [32, 33], [50, 51], [32, 33], [51, 52], [32, 33], [52, 53], [32, 33], [53, 54], [32, 33], [54, 55], [32, 33], [55, 56], [32, 33], [56, 57], [32, 33], [57, 58], [32, 33], [49, 50], [48, 49], [32, 33], [49, 50], [49, 50], [32, 33], [49, 50], [50, 51], [32, 33], [49, 50], [51, 52], [32, 33], [49, 50], [52, 53], [32, 33], [49, 50], [53, 54], [32, 33], [49, 50], [54, 55], [32, 33], [49, 50], [55, 56], [32, 33], [49, 50], [56, 57], [32, 33], [49, 50], [57, 58], [32, 33], [50, 51], [48, 49], [32, 33], [50, 51], [49, 50]]}}, 'tolerated': ()}], 2),
}
URL, KEY = os.environ["URL"], os.environ.get("VLLM_API_KEY", "none")
THREADS = concurrent.futures.ThreadPoolExecutor(20000)
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

def call(route, body=None):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + KEY}
    return OPENER.open(urllib.request.Request(URL + route, body and json.dumps(body).encode(), headers))

async def waited(function, *arguments):
    try:
        return await asyncio.get_running_loop().run_in_executor(THREADS, function, *arguments)
    except urllib.error.HTTPError as error:
        raise refusal(error.code, error.read().decode(), "HTTP %d" % error.code)
    except Exception as error:
        raise TroubleError(DROPPED, "no answer: %r" % error)

class Http:
    async def ask(self, route, body):
        return await waited(lambda: json.load(call(route, body)))

    async def events(self, route, body):
        if not body.get("stream"):
            yield await self.ask(route, body)
            return
        reply = await waited(call, route, body)
        try:
            while line := await waited(reply.readline):
                event = json.loads(line[5:]) if line.startswith(b"data: {") else {}
                if event.get("error"):
                    raise refusal(event["error"].get("code"), event["error"], "an error event in the stream")
                yield event
        finally:
            THREADS.submit(reply.close)

def counters():
    found = {}
    with contextlib.suppress(OSError):
        for name, value in re.findall(r"(?m)^(vllm:\w+)(?:\{.*\})? (\S+)$", call("/metrics").read().decode()):
            if name in COUNTERS:
                found[COUNTERS[name]] = found.get(COUNTERS[name], 0) + float(value)
    return found

async def send(server, probe):
    player, before = Player(Http(), server, probe), counters()
    task, seen, moved = asyncio.ensure_future(player.run()), before, time.monotonic()
    while not (await asyncio.wait([task], timeout=1))[0]:
        if time.monotonic() - max(player.heard_at, moved) > 120:
            if (now := counters()) != seen or not (player.in_flight or player.scripts):
                seen, moved = now, time.monotonic()
            elif player.in_flight:
                end(11, "FAILED: no answer in 120 s")
            else:
                player.spawn(player.canary())
    task.result()
    check_counters({name: value - before.get(name, 0) for name, value in counters().items()}, probe["wants"], player.canaries)

def end(status, said):
    print(said, flush=True)
    os._exit(status)

async def main():
    try:
        model = json.load(call("/v1/models"))["data"][0]["id"]
    except Exception as error:
        end(12, "refused: no server answers: %r" % error)
    probes, times = SIDES[sys.argv[1]]
    try:
        for probe in probes[:-1] + probes[-1:] * times:
            await send({"url": URL, "model": model, "api_key": KEY, "tokens": TOKENS}, probe)
    except TroubleError as trouble:
        status = {REJECTED: 12, SHORT: 12, WRONG: 13}.get(trouble.ending, 10)
        end(status, ("refused: " if status == 12 else "FAILED: ") + (trouble.detail + "\n" + trouble.excerpt).strip())
    end(0, "served")

asyncio.run(main())
END_OF_CLIENT
}

untested() { tail -n 20 "$LOG"; say "Could not be tested: $1"; exit 125; }
failed() {
  [ "$1" = 13 ] || untested "it failed, but not by its output."
  say "Reproduced."
  exit 1
}

start env \
  STANDIN_FAULTS='[{"when": "k and prompt >= 113 and '"'"'CURED'"'"' not in env", "do": "diverge"}]' \
  VLLM_TARGET_DEVICE=cpu \
  VLLM_NO_USAGE_STATS=1 \
  DO_NOT_TRACK=1 \
  "${VLLM}" tiny/model \
  --speculative-config '{"method": "dflash", "model": "tiny/draft", "num_speculative_tokens": 15}' \
  --host 127.0.0.1 \
  --port "${PORT}" ||
  untested "the server that should work does not start."
send passing 'prompt_tokens 112' || untested "the request that should pass does not."

send failing 'prompt_tokens 113'
status=$?
case $status in 0) ;; 10 | 11 | 13) failed $status ;; *) untested "the request was not exercised." ;; esac
say "Not reproduced."
