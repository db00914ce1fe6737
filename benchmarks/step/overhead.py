"""The time that a step spends outside llama.cpp's passes.

Without a model it is that of a step as a GPU gets it, on a tiny pair with a large vocabulary.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp

import localspec
from localspec.api.model import engine_of
from localspec.bench.prompts import read_prompts
from localspec.engine.core import EngineCore
from localspec.options import RequestOptions
from localspec.spec.cost_curve import CostCurve
from tests.support import replay, tiny
from tests.support.planning import as_on_a_gpu

MODES: dict[str, RequestOptions] = {
    "plain": {"seed": 1, "speculation": "off"},
    "greedy": {"temperature": 0},
    "sampled": {"seed": 1},
}


@dataclass(frozen=True)
class Timed:
    """One step: its seconds, those outside llama.cpp, and the tokens of each of its passes."""

    whole: float
    own: float
    sizes: list[int]


class GivenCurve(CostCurve):
    """Does the work of learning, but is told that each pass took what it expected."""

    def __init__(self, times: list[float]) -> None:
        super().__init__([*times, 0, 0])

    def observe(self, num_tokens: int, num_cached: int, num_seqs: int, seconds: float) -> None:
        expected = self.state[min(num_tokens, self.max_tokens) - 1]
        super().observe(num_tokens, num_cached, num_seqs, float(expected))


def timed_steps(model: localspec.Model, replies: Iterator[localspec.Reply]) -> list[Timed]:
    """Times whole steps of decoding, from the scheduling to the handing over of their tokens."""
    engine, decode, passes, steps = engine_of(model), llama_cpp.llama_decode, [], []

    def timed_decode(context: Any, batch: Any) -> Any:
        began, status = time.perf_counter(), decode(context, batch)
        passes.append((time.perf_counter() - began, batch.n_tokens))
        return status

    def timed_step() -> bool:
        passes.clear()
        decoding = all(request.spec for request in engine.scheduler.requests)
        began, worked = time.perf_counter(), EngineCore._step(engine)
        whole = time.perf_counter() - began
        if worked and decoding:
            inside = sum(seconds for seconds, _ in passes)
            steps.append(Timed(whole, whole - inside, [tokens for _, tokens in passes]))
        return worked

    with (
        mock.patch.object(llama_cpp, "llama_decode", timed_decode),
        mock.patch.object(engine.thread, "_step", timed_step),
    ):
        for reply in replies:
            reply.text()
    return steps


def report(label: str, steps: list[Timed]) -> None:
    own = statistics.mean(step.own for step in steps)
    print(
        f"{label}: {own * 1e3:.2f} ms, {own / statistics.mean(step.whole for step in steps):.1%}",
        f"of {len(steps)} steps",
        f"with {statistics.mean(step.sizes[-1] for step in steps):.1f} tokens",
        f"and {statistics.mean(len(step.sizes) - 1 for step in steps):.1f} draft passes",
    )


def real(name: str) -> None:
    prompts = [prompt.text for prompt in read_prompts()[::3]]
    with localspec.load(name) as model:
        for mode, options in MODES.items():
            engine_of(model).forget()
            brief = options | {"max_tokens": 64}
            report(mode, timed_steps(model, (model.chat(prompt, **brief) for prompt in prompts)))


def generated(folder: Path, vocabulary: int, prompt_length: int) -> None:
    size = prompt_length + 4096
    # As sure of itself as a real model, so that about three draft tokens a step are kept.
    shape = {"tokens": tiny.large_vocabulary(vocabulary), "context": size, "sharpness": 12}
    shape |= {"layers": 1, "width": 16}
    target = tiny.random_model(folder / "target.gguf", **shape)
    prompt = ("".join(prompt.text for prompt in read_prompts()) * 100)[:prompt_length]
    for label, mode, size_wanted, draft in (
        ("plain", "plain", 1, {"noise": 0.1}),
        ("a useless draft", "sampled", 1, {"contrary": True}),
        ("a good draft", "sampled", 8, {"noise": 0.1}),
    ):
        path = tiny.random_model(folder / "draft.gguf", **draft, **shape)
        with (
            as_on_a_gpu(),
            localspec.load(target, path, context=size, threads=1) as model,
        ):
            engine, (costs, _, draft_costs) = engine_of(model), replay.GPUS["CUDA-like"]
            engine.spec_controller.curve = GivenCurve(costs)
            engine.drafts[0].curve = GivenCurve(draft_costs)
            seeded = (MODES[mode] | {"seed": seed, "max_tokens": 150} for seed in range(6))
            steps = timed_steps(model, (model.complete(prompt, **each) for each in seeded))
        report(label, [step for step in steps if step.sizes[-1] == size_wanted])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--vocabulary", type=int, default=150_000)
    parser.add_argument("--prompt-length", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.model:
        return real(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        return generated(Path(folder), arguments.vocabulary, arguments.prompt_length)


if __name__ == "__main__":
    main()
