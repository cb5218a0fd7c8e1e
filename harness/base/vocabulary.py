"""The words of which errors and settings are made. They say nothing of any person, site or secret.

The list is fixed, so that what is posted does not depend on a guess. A word that is missing costs some detail in a
report, and never a leak. So add no pronoun, name or word of everyday talk.
"""

import re

_WORDS = frozenset(
    """
    a abort aborted aborting above accelerator accept acceptance accepted access across actor address after again align
    aligned all allocate allocated allocation allowed already also always among an and another answer answered any api
    application architecture are arg args argument arguments array as asked assert assertion assignment async
    asynchronously asyncio at attempted attention attr attribute auto available avg backend backlog backtrace bad base
    batch batched be because been before began below between bf bfloat binary blank block blocking blocks body bool boot
    both bound bounds broadcast broken budget buffer build bus busy but by byte bytes cache cached caching call callable
    called calls can cancelled cannot capacity capture caught cause changed channel chat check checked checks child
    choice chunk chunked class client closed code collective command communicator compile compiled compiler complete
    completion completions computed config configuration connect connection consider constraint container content
    context control convert converted core coredump corrupted could count counter counters cpu crash crashed cublas cuda
    cudnn current data dead debug debugging decode decoded decoder default defined degenerate denied dense details
    detected device dict did died differs dim dimension dimensions directory disabled disk division does double down
    draft drafted drafter drafts driver dtype due dummy dump dumping during each eager ecc elements embedding embeddings
    empty enable enabled encode encoder encountered end ended ends engine enough entries eof equal errno error errors
    event exactly exceed exceeded exceeding exceeds exception execute execution executor existing exit exited expanded
    expected failed failure failures false fatal fault few file find finish finished first flashinfer float following
    for format forward found fp frame free from fsm full function gateway gather gave generate generated generation
    generator gib given global gloo gone got gpu gpus grammar graph greater gt handler handling hang hardware has have
    header health high hip hit host http hung id ids if illegal image implemented in incorrect incorrectly index indexes
    indices inf info init initialization initialized input inputs instance instruction int integer internal into invalid
    is issue it item items iterable iteration its json kernel kernels key keys kib kill killed kv lacks large larger
    last launch layer layers least left len length lengths less limit line linear list llm load loading local localhost
    log logits logprobs long longer lookup loop lora lost low made mamba manager many mask mat match matrix max maximum
    may meanwhile memory message messages method mib might min minimum misaligned mismatch missing mm mode model models
    module moe more most mp multimodal multiple multiplied must name named nan native nccl ndim needed needle needs
    negative never new next no node non none not nothing now null num number numpy nvidia object occurred of off offset
    on once one only op operand operands operation operator or os other out output outputs over overflow parallel
    parameter parameters parse parser pass past peer pending permission pid pipe please point pool pooling port position
    positional positions positive prefill prefix probability probe proc process processes processing profile progress
    prompt prompts py python quantization query queue raise raised range rank ray reached read reading reason reasoning
    rebooted received recent refused rejected remote replay reply report reported req reqs request requested requests
    required requires reserved reset response restart restarted result return returned root rope rotary row rows rpc run
    runner running runtime s same sample sampler sampling says scalar scheduled scheduler schema script seconds see seen
    segfault segment segmentation selected self sent seq seqs sequence served server service serving set setting shape
    shapes shared short should shows shutdown shutting side sigabrt sigkill signal sigsegv sigterm silent since
    singleton size sizes slice sliding slot slots small so socket some space spec specified speculation speculative
    stack stacktrace start started startup state stats status stayed std step still stop stopped str stream stride
    string structured stuck subscriptable such support supported t target template tensor tensors terminate terminated
    terminating test text than that the then there this though thread throughput throwing time timed timeout to token
    tokenizer tokens too tool tools top torch total tp trace traceback tried triggered triton true tuple type types
    unable unary unavailable uncorrectable under unexpected unexpectedly unhandled unhashable unknown unpack unspecified
    unsupported up usage use used using valid validation value values variable version vllm vocab vocabulary wait waited
    waiting warning was watchdog weight weights went were what when which while why will window with without worker
    workers would write wrong xid yarn yet zero
    """.split()  # noqa: SIM905
)
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W_]+")
_LONGEST_NUMBER = 3  # digits in a name, as in float16 or sm_120


def parts_of(name: str) -> list[str]:
    """Split a name into its words and numbers, in lower case: `secretKey_2` has secret, key and 2."""
    return [part.lower() for part in _PART.findall(name)]


def is_common_word(word: str) -> bool:
    """Return True for one word of the list, in any case."""
    return word.lower() in _WORDS


def is_common(name: str) -> bool:
    """Return True if a name is made only of the listed words of errors and settings, and at most one short number.

    `NoneType` and `bfloat16` are such names. They say nothing of any person or site.
    """
    parts = parts_of(name)
    words = [part for part in parts if not (part.isdecimal() and len(part) <= _LONGEST_NUMBER)]
    return bool(words) and len(parts) - len(words) <= 1 and _WORDS.issuperset(words)
