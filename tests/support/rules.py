"""Models that count, with heads that count along only if they are driven rightly.

A word is a number, held as four one-hot digits of coprime bases beside a constant. Every layer of
the target adds `STRIDE` to it, so that no two layers' inputs are alike, and the output matrix names
the next word. A head takes each digit from another place: its token, the target's state, and a
near and a far cell of a cache.
"""

import math

import numpy as np

from tests.support import heads, tiny
from tests.support.architectures import HEADS, KINDS, TARGETS, HParams, tapped

BASES = (3, 5, 7, 8)
TOKEN, STATE, NEAR, FAR = DIGITS = range(len(BASES))
COUNT, FIRST = math.prod(BASES), len(tiny.vocabulary())
ONE = sum(BASES)  # The constant's place.
W = 64
SIZE = HParams(width=W, ffn_width=W, head_dim=W, kv_heads=4, vocabulary=FIRST + COUNT)
STRIDE = 11
END = SIZE.layers * STRIDE  # What the target's last state has had added.
FAR_BACK, BLOCK_BACK = 40, 16
PROMPT_WORDS = FAR_BACK + 8
SHARP = 14.0

_ALL = np.eye(W)
_CONSTANT = np.diag(_ALL[ONE])


def word(number):
    return f"w{number % COUNT:03}."


def text(start, count):
    return "".join(word(start + step) for step in range(count))


def prompt(start=0):
    """Long enough for the farthest cell that a head reads."""
    return text(start, PROMPT_WORDS)


def is_gap(token):
    """Whether a head with gaps lacks this word."""
    return (token - FIRST) % 11 == 0


def _add(amount, *digits):
    """The matrix that adds to these digits, and drops all else."""
    matrix = np.zeros((W, W))
    for digit in digits:
        start, base = sum(BASES[:digit]), BASES[digit]
        matrix[start + (np.arange(base) + amount) % base, start + np.arange(base)] = 1
    return matrix


def _table(amount):
    """Each token's number plus `amount`, as digits."""
    numbers = np.arange(SIZE.vocabulary) - FIRST + amount
    return sum(_ALL[sum(BASES[:digit]) + numbers % BASES[digit]] for digit in DIGITS)


def _output(gaps=False):
    tokens = np.arange(SIZE.vocabulary)
    known = (tokens >= FIRST) & ~(is_gap(tokens) & gaps)
    return SHARP * _table(END - 1) * known[:, None]


def _pairs(distance, interleaved=False):
    """After RoPE, this as a query best matches the key `_pairs(0)` that lies so far back."""
    angles = -distance * 10_000.0 ** (-np.arange(W // 2) / (W // 2))
    return np.stack([np.cos(angles), np.sin(angles)], axis=int(interleaved)).ravel()


def _attention(block, reads, gated=False, interleaved=False):
    """`reads` maps a distance back to the matrix by which that cell's input is added."""
    inputs = next(iter(reads.values())).shape[1]
    constant, spare = np.eye(inputs)[ONE], [np.zeros((W, inputs))] * (SIZE.heads - len(reads))
    queries = [np.outer(_pairs(back, interleaved), constant) for back in reads] + spare
    if gated:
        queries = [part for query in queries for part in (query, 0 * query)]
    return {
        f"blk.{block}.attn_q": 128 * np.vstack(queries),
        f"blk.{block}.attn_k": np.vstack([np.outer(_pairs(0, interleaved), constant)] * SIZE.heads),
        f"blk.{block}.attn_v": np.vstack([*reads.values(), *spare]),
        f"blk.{block}.attn_output": np.hstack([_ALL] * SIZE.heads) * (2 if gated else 1),
        f"blk.{block}.attn_q_norm": np.full(W, 128 * 0.5**0.5),
        f"blk.{block}.attn_k_norm": np.full(W, 0.5**0.5),
    }


def _target(architecture):
    gemma = architecture == "gemma4"
    tensors = {"token_embd": (_table(0) + _ALL[ONE]) / (W**0.5 if gemma else 1)}
    tensors["output"] = _output()
    for block in range(SIZE.layers):
        # A gate that is wide open makes the feed-forward part linear.
        tensors[f"blk.{block}.ffn_gate"] = 20 * np.outer(np.ones(W), _ALL[ONE])
        tensors[f"blk.{block}.ffn_up"] = (_add(STRIDE, *DIGITS) - _add(0, *DIGITS)) / 20
        tensors[f"blk.{block}.ffn_down"] = _ALL
        if gemma:  # Its cache is for the assistant alone.
            tensors |= _attention(block, {0: _ALL})
            tensors[f"blk.{block}.attn_output"] = np.zeros((W, SIZE.heads * W))
            tensors[f"blk.{block}.post_ffw_norm"] = np.full(W, (2 * len(BASES) / W) ** 0.5)
    return tensors


def _mtp(gaps):
    block = SIZE.layers
    joined = np.hstack([_add(END, TOKEN) + _CONSTANT, _add(1, STATE, NEAR, FAR)])
    reads = {0: -_add(0, NEAR, FAR), 2: _add(2, NEAR), FAR_BACK: _add(FAR_BACK, FAR)}
    own = {f"blk.{block}.nextn.eh_proj": joined} | _attention(block, reads, gated=True)
    more = {f"blk.{block}.nextn.shared_head_head": _output(gaps)} if gaps else {}
    return _target("qwen35") | own, more


def mtp_of_the_token_alone():
    """Tensors with which an MTP head is right after any text, as the target is."""
    joined = np.hstack([_add(END, *DIGITS) + _CONSTANT, 0 * _ALL])
    own = {"nextn.eh_proj": joined, "attn_output": np.zeros((W, SIZE.heads * W))}
    return {f"blk.{SIZE.layers}.{name}.weight": np.float32(value) for name, value in own.items()}


def _assistant(gaps):
    """All its rows have one position, so its state counts the drafts, in the constant's place."""
    width, depths = HEADS["assistant"](SIZE).keys["embedding_length"], range(BLOCK_BACK)
    depth = np.diag(sum(_ALL[ONE + drafted] for drafted in depths))
    joined = np.hstack([_add(END, TOKEN), _add(1, STATE) + depth])
    tensors = {
        "token_embd": _output(gaps)[:, :width],
        "nextn.pre_projection": joined[:width],
        "nextn.post_projection": (_add(0, STATE) + np.roll(depth, 1, axis=0))[:, :width],
    }
    for block, (digit, back) in enumerate({NEAR: BLOCK_BACK, FAR: FAR_BACK}.items()):
        query = sum(np.outer(_pairs(back - drafted), _ALL[ONE + drafted]) for drafted in depths)
        read = _add(back + (2 - block) * STRIDE, digit)
        tensors[f"blk.{block}.attn_q"] = np.vstack([query] * SIZE.heads)[:, :width]
        tensors[f"blk.{block}.attn_q_norm"] = np.full(W, 16 * 0.5**0.5)
        tensors[f"blk.{block}.attn_output"] = np.hstack([read] * SIZE.heads)[:width]
        tensors[f"blk.{block}.post_attention_norm"] = np.full(width, width**-0.5)
    return tensors, {}


def _fusion():
    """From three layers' inputs to the target's last state, with digits from each."""
    shares = zip(tapped(SIZE), ((TOKEN, STATE), (NEAR,), (FAR,)), strict=True)
    parts = [_add(END - layer * STRIDE, *digits) for layer, digits in shares]
    return np.hstack([parts[0] + _CONSTANT, *parts[1:]])


def _eagle3(gaps):
    none = np.zeros((W, W))
    reads = {
        0: np.hstack([_add(END, TOKEN), _add(1, STATE) - _add(0, *DIGITS)]),
        2: np.hstack([none, _add(3, NEAR)]),
        FAR_BACK: np.hstack([none, _add(FAR_BACK + 1, FAR)]),
    }
    tensors = {"fc": _fusion()} | _attention(0, reads, interleaved=True)
    return tensors, {"output": _output(gaps)} if gaps else {}


def _eagle3_d2t(gaps):
    known = np.flatnonzero(_output(gaps).any(axis=1))[::-1]
    return _eagle3(gaps)[0], {"d2t": known, "output": _output()[known]}


def _dflash(gaps, near=(TOKEN, STATE, NEAR), ahead=0):
    """What it reads drowns its rows' own tokens. A row drafts the word `ahead` of its place."""
    reads = {BLOCK_BACK: near, FAR_BACK: (FAR,)}
    reads = {back: 16 * _add(back + ahead - 1, *digits) for back, digits in reads.items()}
    tensors = {"fc": _fusion()} | _attention(0, reads)
    return tensors, {"output": _output(gaps)} if gaps else {}


def _from_the_guess_before():
    """Two tables, whose product is high where one word's first digit follows the other's."""
    return (_table(1) @ _add(0, TOKEN))[:, :32], SHARP * (_table(0) @ _add(0, TOKEN))[:, :32]


def _dspark(gaps):
    tensors, more = _dflash(gaps, (STATE, NEAR), ahead=1)
    tensors["markov_w1"], tensors["markov_w2"] = _from_the_guess_before()
    return tensors | {"conf_proj.bias": np.full(1, 4.0)}, more


def _dflash2(gaps):
    tensors, more = _dflash(gaps, (STATE, NEAR))
    tensors["selector_predecessor"], tensors["selector_successor"] = _from_the_guess_before()
    tensors["selector_hidden"] = 16 * np.outer(np.ones(32), _ALL[ONE])
    unchanged = np.stack([[np.ones(W), np.zeros(W)]] * 2)
    return tensors | {"blk.0.attn_conv_base": unchanged}, more


# Each gives the values of its plan's tensors, and any tensors beyond the plan.
_HEADS = {
    "mtp": _mtp,
    "mtp-file": _mtp,
    "assistant": _assistant,
    "dflash": _dflash,
    "dflash2": _dflash2,
    "dspark": _dspark,
    "eagle3": _eagle3,
    "eagle3-d2t": _eagle3_d2t,
}


def _write(path, kind, given, more=(), noise=0.0, **changes):
    """Matrices that are not given are zero, and norms leave a number as it is."""
    plan, values = (TARGETS | HEADS)[kind](SIZE), {}
    for name, shape in plan.shapes.items():
        if name.endswith("norm.weight") or "norm_2" in name:
            usual = ((len(BASES) + 1) / shape[0]) ** 0.5
        else:
            usual = len(shape) == 1 and "ssm" not in name
        value = given.get(name.removesuffix(".weight"), np.full(shape, usual))
        if noise and len(shape) > 1 and (kind != "mtp" or f"blk.{SIZE.layers}." in name):
            value = value + noise * heads.random_tensor(name, shape)
        values[name] = value.astype(np.float32)
    for name, value in dict(more).items():
        values |= {name: value.copy()} if name == "d2t" else {f"{name}.weight": np.float32(value)}
    tokens = tiny.vocabulary((word(number), 4) for number in range(COUNT))
    return heads.write(path, plan, values, tokens, **changes)


def pair(folder, kind, target=None, *, gaps=False, **changes):
    """A target and its head, which is None when built in. `changes` apply to the head.

    The target continues `prompt(n)` with `text(n + PROMPT_WORDS, ...)`. A head with `gaps` is wrong
    at every word that `is_gap`, and right at all others. `noise` adds so much of random weights
    to all of a head's matrices.
    """
    head = _write(folder / f"counting-{kind}.gguf", kind, *_HEADS[kind](gaps), **changes)
    if kind == "mtp":
        return head, None
    target = target or KINDS[kind]
    return _write(folder / f"counting-{target}.gguf", target, _target(target)), head
