"""Each check passes on a sound device and on one that rounds, and fails on each kind of fault."""

import math

import numpy as np
import pytest

from localspec.backend.context.llama_context import LlamaContext
from localspec.backend.ffi import devices, native
from localspec.backend.kv.sequence import LlamaSequence
from localspec.doctor import passes, speculation, tools
from localspec.doctor.job import Job
from localspec.doctor.recorder import LogitsRecorder
from localspec.doctor.results import GGML_KERNELS, OUR_KERNELS, CheckFailed


def said(kind, text):
    if kind != "step":
        print(text)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """With no time left, a check does the least that it can."""
    monkeypatch.setattr(native, "listeners", [])
    return lambda device, deadline=0: Job(tmp_path, device, deadline, said)


@pytest.fixture
def noisy(monkeypatch):
    """Adds noise of this size, in the logits' own spread, to the target's passes that are `hit`."""
    run, random = LlamaContext.run, np.random.default_rng(0)

    def arrange(size, hit):
        def edited(context, parts):
            results = run(context, parts)
            for part, rows in zip(parts, results, strict=True):
                if context.settings.verifies and len(rows) and hit(context, part):
                    rows += size * rows.std() * random.uniform(-1, 1, rows.shape)
            return results

        monkeypatch.setattr(LlamaContext, "run", edited)

    return arrange


def has_draft_tokens(context, part):
    return part.outputs > 1


@pytest.mark.slow
def test_our_kernels_pass_on_every_model(job):
    assert speculation.check(job(OUR_KERNELS, math.inf)).endswith("on 4 of 4 models.")


def test_rounding_may_change_words_but_not_on_our_kernels(job, noisy):
    noisy(0.15, has_draft_tokens)
    assert not speculation._check_model(job(GGML_KERNELS, math.inf), "dense")[0]
    with pytest.raises(CheckFailed, match="do not have the bits"):
        speculation.check(job(OUR_KERNELS))


def test_wrong_logits_in_multi_token_passes_are_a_fault(job, noisy):
    noisy(0.4, has_draft_tokens)
    with pytest.raises(CheckFailed, match="from plain decoding's: more than rounding"):
        speculation.check(job(GGML_KERNELS))


def test_one_wrong_cell_in_the_kv_cache_is_a_fault(job, monkeypatch):
    keep, spoilt = LlamaSequence.keep, []

    def keeping_another_token(sequence, path):
        keep(sequence, path)
        if len(path) > 1 and not spoilt:
            spoilt.append(sequence.tokens[-1])
            sequence.truncate(len(sequence.tokens) - 1)
            sequence.feed([400], 0)
            sequence.tokens[-1] = spoilt[0]

    monkeypatch.setattr(LlamaSequence, "keep", keeping_another_token)
    with pytest.raises(CheckFailed, match="from plain decoding's: more than rounding"):
        speculation.check(job(GGML_KERNELS))


def test_a_wrong_choice_from_the_right_logits_is_a_fault(job, monkeypatch):
    """As from a faulty top-k on a GPU."""
    run = LogitsRecorder.run
    monkeypatch.setattr(
        LogitsRecorder, "run", lambda *given: [np.roll(r, 1, 1) for r in run(*given)]
    )
    with pytest.raises(CheckFailed, match="not the best of its row"):
        speculation.check(job(GGML_KERNELS))


def test_a_device_that_is_always_wrong_alike_is_a_fault(job, monkeypatch):
    run = LlamaContext.run

    def scaled(context, parts):
        return [rows * (1.3 if context.weights.kernels else 1) for rows in run(context, parts)]

    monkeypatch.setattr(LlamaContext, "run", scaled)
    with pytest.raises(CheckFailed, match="from the CPU's"):
        speculation.check(job(OUR_KERNELS))


def test_a_draft_that_is_never_rejected_shows_nothing(job, monkeypatch):
    monkeypatch.setattr(speculation, "_DRAFT_NOISE", 0.0)
    monkeypatch.setattr("localspec.spec.proposers.ngram.NgramProposer.begin", lambda *_: None)
    with pytest.raises(CheckFailed, match=r"(\d+) of \1 guesses were accepted"):
        speculation.check(job(OUR_KERNELS))


def test_a_call_needs_the_templates_own_form(job, monkeypatch):
    assert tools.check(job("")) == "Both are valid."
    next(job("").folder.glob("*.gguf")).unlink()
    monkeypatch.setattr(tools, "_TEMPLATE", "{% for m in messages %}{{ m.content }}{% endfor %}")
    with pytest.raises(CheckFailed, match="no call in the template's form"):
        tools.check(job(""))


@pytest.mark.parametrize(("seconds_a_token", "whole"), [(1e-5, True), (0.05, False)])
def test_a_slow_device_does_less_in_its_time(job, monkeypatch, capsys, seconds_a_token, whole):
    now = [0.0]

    def feed(sequence, tokens, outputs=1):
        now[0] += seconds_a_token * len(tokens)

    monkeypatch.setattr("localspec.loading.loader.make_timer", lambda *_: float)
    monkeypatch.setattr(LlamaSequence, "feed", feed)
    monkeypatch.setattr(passes, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(Job, "seconds_left", property(lambda _: 10 - now[0]))
    monkeypatch.setattr(passes, "_WHOLE", passes._ONE_LAYER)
    monkeypatch.setattr(passes, "_WHOLE_BYTES", 0)
    summary = passes.measure(job(GGML_KERNELS))
    assert summary.startswith("One layer only: 50.0 ms for 1 row") != whole
    assert ("| 17 | 24 | 32 |" in capsys.readouterr().out) == whole
    assert now[0] <= 10


@pytest.mark.gpu
def test_a_gpu_passes(job):
    assert speculation.check(job(devices.gpus()[0].name)).startswith("The same text")
