"""The speculation check tests that a device gives the same text with and without speculation.

Where our kernels do all the work, the logits must be bit-identical. Elsewhere llama.cpp's rounding
depends on the batch size, and two nearly tied tokens may change places, so the texts alone cannot
tell rounding from a fault. There the logits behind each token must be near those of a one-token
forward pass. A device that is always wrong in the same way would pass that test, so they must also
be near those of ggml's CPU kernels.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.api.model import Model, engine_of
from localspec.backend.interface import Logits, shared_length
from localspec.doctor import models
from localspec.doctor.job import Job
from localspec.doctor.planning import eager
from localspec.doctor.recorder import LogitsRecorder
from localspec.doctor.results import GGML_KERNELS, OUR_KERNELS, CheckFailed
from localspec.events import Stats
from localspec.generated import weights
from localspec.generated.file import Tensor
from localspec.generated.weights import ModelShape
from localspec.options import Speculation

_DENSE = ModelShape("qwen3", 2, 512, 512, heads=4, kv_heads=2, vocabulary=1024, tied=False)
# The first is always checked, and the others while there is time.
SHAPES = {
    "dense": _DENSE,
    # All of its experts are in use, so no rounding can choose another.
    "mixture": replace(_DENSE, architecture="qwen3moe", ffn_width=256, experts=4),
    "hybrid": replace(_DENSE, architecture="qwen35", interval=2, ssm_heads=2, ssm_groups=2),
    "sliding-window": replace(_DENSE, architecture="gemma4", interval=2),
}
# This is the largest `distance` that passes. `docs/gpu.md` has what rounding and faults have given.
MAX_DISTANCE = 0.15
_MODES: dict[str, Speculation] = {"chains": 4, "trees": "auto"}
_PROMPT = list(range(300, 312))
_MIN_TOKENS, _MAX_TOKENS = 12, 48
_LOGIT_SCALE, _DRAFT_NOISE = 4.0, 0.25
# With these scales, one wrong cell of the KV cache changes the reply, rounding hardly does, and a
# reply does not repeat one token.
_EMBEDDING_SCALE, _QUERY_SCALE = 0.4, 1.5


@dataclass(frozen=True)
class RecordedReply:
    """A RecordedReply is a reply's tokens, with the logits from which each was sampled."""

    tokens: list[int]
    logits: Logits
    stats: Stats


def check(job: Job) -> str:
    models.start_llama_cpp(job)
    models.require_device(job)
    job.write(
        "| Model | Guesses | Accepted | Rejected | Tokens as in plain decoding | Distance |",
        "|---|---|--:|--:|--:|--:|",
    )
    gaps: dict[str, float] = {}
    equal, took = True, 0.0
    for name in SHAPES:
        if gaps and took > job.seconds_left:
            break
        began = time.monotonic()
        same, gaps[name] = _check_model(job, name)
        equal, took = equal and same, time.monotonic() - began
    if job.device != GGML_KERNELS:
        figures = ", ".join(f"{name} {gap:.3f}" for name, gap in gaps.items())
        job.write("", f"Distance from the logits of {GGML_KERNELS}: {figures}.")
    how = "The same text" if equal else "The same text up to rounding"
    cut = " There was no time for more." if len(gaps) < len(SHAPES) else ""
    return f"{how} on {len(gaps)} of {len(SHAPES)} models.{cut}"


def _check_model(job: Job, name: str) -> tuple[bool, float]:
    """Returns whether all tokens are equal, and how far the logits are from the CPU's."""
    target = models.ensure_model(job, name, lambda path: _write(path, SHAPES[name], 0.0))
    draft = models.ensure_model(
        job, f"{name}-draft", lambda p: _write(p, SHAPES[name], _DRAFT_NOISE)
    )
    with eager(models.load(job, job.device, target, draft, context=256)) as model:
        engine = engine_of(model)
        if job.device == OUR_KERNELS and not engine.kernel_share:
            raise CheckFailed(f"Our kernels took none of the {name} model's weights.")
        recorder = LogitsRecorder(engine.target)
        decode = functools.partial(_decode, job, model, recorder, _affordable_tokens(job, model))
        plain = decode("off", f"decoding the {name} model plainly")
        runs = {}
        for way, mode in _MODES.items():
            runs[way] = decode(mode, f"decoding the {name} model with {way}")
        for way, run in runs.items():
            _compare(job, model, run, plain, name, way)
        if engine.target.branches and not recorder.branched:
            raise CheckFailed(f"No tree on the {name} model had a branch.")
    gap = 0.0
    if job.device != GGML_KERNELS:
        with models.load(job, GGML_KERNELS, target, context=256) as reference:
            gap = distance(plain.logits, _logits_along(job, reference, plain.tokens))
    if not gap <= MAX_DISTANCE:
        raise CheckFailed(
            f"The {name} model's logits are {gap:.2f} from the CPU's: more than rounding."
        )
    return all(run.tokens == plain.tokens for run in runs.values()), gap


def _affordable_tokens(job: Job, model: Model) -> int:
    """Returns a reply's length. In all, a token takes ten small passes and a third of a large."""
    curve = model.cost_curve()
    fitting = job.seconds_left / (10 * curve[0] + curve[-1] / 3)
    return int(min(max(fitting, _MIN_TOKENS), _MAX_TOKENS))


def _compare(
    job: Job, model: Model, run: RecordedReply, plain: RecordedReply, name: str, way: str
) -> None:
    same, accepted = shared_length(run.tokens, plain.tokens), run.stats.accepted
    length = len(run.tokens)
    expected = plain.logits if same == length else _logits_along(job, model, run.tokens)
    gap, rejected = distance(run.logits, expected), run.stats.drafted - accepted
    job.write(f"| {name} | {way} | {accepted} | {rejected} | {same} of {length} | {gap:.3f} |")
    where = f"With {way} on the {name} model"
    if not gap <= MAX_DISTANCE:
        raise CheckFailed(
            f"{where}, logits are {gap:.2f} from plain decoding's: more than rounding."
        )
    target = engine_of(model).target
    on_ggml = target.recurrent and not target.on_hybrid_kernels
    if gap and job.device == OUR_KERNELS and not on_ggml:
        raise CheckFailed(f"{where}, the logits do not have the bits of plain decoding's.")
    if not (accepted and rejected):
        raise CheckFailed(f"{where}, {accepted} of {run.stats.drafted} guesses were accepted.")


def distance(logits: Logits, expected: Logits) -> float:
    """Returns the worst row's RMS error over its standard deviation, or NaN if any logit is NaN."""
    errors = np.sqrt(np.square(logits - expected).mean(axis=1))
    return float((errors / expected.std(axis=1)).max())


def _write(path: Path, shape: ModelShape, noise: float) -> None:
    """Writes a model. A draft is its target with noise in the final norm."""
    norm = _LOGIT_SCALE * (1 + noise * np.random.default_rng(0).standard_normal(shape.width))
    table, scale = (shape.vocabulary, shape.width), _EMBEDDING_SCALE * shape.width**0.5
    changed: dict[str, Tensor] = {
        "output_norm.weight": norm.astype(np.float32),
        "token_embd.weight": weights.matrix(Type.Q4_K, *table, seed=1, scale=scale),
    }
    query_scale = _QUERY_SCALE
    if shape.architecture == "gemma4":
        # Gemma scales up its embeddings, and does not scale down its attention's scores.
        changed["token_embd.weight"] = weights.matrix(Type.Q4_K, *table, seed=1, scale=2.0)
        query_scale *= shape.head_dim**-0.5
    for name in shape.layout().shapes:
        if "attn_q_norm" in name:
            changed[name] = np.full(shape.head_dim, query_scale, np.float32)
    weights.write(path, shape, changed)


def _decode(
    job: Job, model: Model, recorder: LogitsRecorder, length: int, mode: Speculation, doing: str
) -> RecordedReply:
    engine_of(model).forget()
    reply = model.complete(_PROMPT, temperature=0, max_tokens=length, speculation=mode)
    for _ in reply.events():
        job.step(doing)
    if len(tokens := reply.tokens) != length:
        raise CheckFailed(f"While {doing}, a reply ended after {len(tokens)} of {length} tokens.")
    logits = recorder.take(_PROMPT, tokens)
    if not np.isfinite(logits).all():
        raise CheckFailed(f"While {doing}, some logits were not finite.")
    # On a GPU this tests its top-k, since the recorder has fetched whole rows.
    if (logits[range(length), tokens] < logits.max(axis=1)).any():
        raise CheckFailed(f"While {doing}, a token was not the best of its row.")
    return RecordedReply(tokens, logits, reply.stats)


def _logits_along(job: Job, model: Model, tokens: Sequence[int]) -> Logits:
    """Computes the logits behind each token again, with one token in each forward pass."""
    sequence, rows = models.empty_sequence(engine_of(model).target), []
    for fed in (_PROMPT, *([token] for token in tokens[:-1])):
        job.step("scoring a reply again")
        rows.append(np.array(sequence.feed(fed)[0], np.float32))
    return np.stack(rows)
