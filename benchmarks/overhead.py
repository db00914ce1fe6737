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
from unittest import mock

import llama_cpp

import localspec
from benchmarks import replay
from localspec.api.model import engine_of
from localspec.bench.prompts import read_prompts
from localspec.engine.model_runner import ModelRunner
from localspec.options import RequestOptions
from localspec.spec.cost_curve import CostCurve
from tests.support import tiny
from tests.support.planning import as_on_a_gpu

MODES: dict[str, RequestOptions] = {
    "plain": {"seed": 1, "speculation": "off"},
    "greedy": {"temperature": 0},
    "sampled": {"seed": 1},
}


@dataclass(frozen=True)
class Timed:
    """One step: its seconds, those outside llama.cpp, and the rows of each of its passes."""

    whole: float
    own: float
    rows: list[int]


class GivenCurve(CostCurve):
    """Does the work of learning, but is told that each pass took what it expected."""

    def __init__(self, times: list[float]) -> None:
        super().__init__([*times, 0, 0])

    def observe(self, rows: int, held: int, texts: int, seconds: float) -> None:
        super().observe(rows, held, texts, self.state[min(rows, self.rows) - 1])


def timed_steps(replies: Iterator[localspec.Reply]) -> list[Timed]:
    """Prompts are left out."""
    decode, step, passes, steps = llama_cpp.llama_decode, ModelRunner.step, [], []

    def timed_decode(context, batch):
        began, status = time.perf_counter(), decode(context, batch)
        passes.append((time.perf_counter() - began, batch.n_tokens))
        return status

    def timed_step(decoder, lanes, cells):
        passes.clear()
        counts, began = all(lane.plan for lane in lanes), time.perf_counter()
        results = step(decoder, lanes, cells)
        whole = time.perf_counter() - began
        inside, rows = sum(seconds for seconds, _ in passes), [rows for _, rows in passes]
        steps.extend([Timed(whole, whole - inside, rows)] * counts)
        return results

    with (
        mock.patch.object(llama_cpp, "llama_decode", timed_decode),
        mock.patch.object(ModelRunner, "step", timed_step),
    ):
        for reply in replies:
            reply.text()
    return steps


def report(label: str, steps: list[Timed]) -> None:
    own = statistics.mean(step.own for step in steps)
    print(
        f"{label}: {own * 1e3:.2f} ms, {own / statistics.mean(step.whole for step in steps):.1%}",
        f"of {len(steps)} steps with {statistics.mean(step.rows[-1] for step in steps):.1f} rows",
        f"and {statistics.mean(len(step.rows) - 1 for step in steps):.1f} draft passes",
    )


def real(name: str) -> None:
    prompts = [prompt.text for prompt in read_prompts()[::3]]
    with localspec.load(name) as model:
        for mode, options in MODES.items():
            engine_of(model).forget()
            report(mode, timed_steps(model.chat(p, max_tokens=64, **options) for p in prompts))


def generated(folder: Path, vocabulary: int, prompt_length: int) -> None:
    size = prompt_length + 4096
    # As sure of itself as a real model, so that about three guesses a step are kept.
    shape = {"tokens": tiny.large_vocabulary(vocabulary), "context": size, "sharpness": 12}
    shape |= {"layers": 1, "width": 16}
    target = tiny.random_model(folder / "target.gguf", **shape)
    prompt = ("".join(prompt.text for prompt in read_prompts()) * 100)[:prompt_length]
    for label, mode, rows, draft in (
        ("plain", "plain", 1, {"noise": 0.1}),
        ("a useless draft", "sampled", 1, {"contrary": True}),
        ("a good draft", "sampled", 8, {"noise": 0.1}),
    ):
        path = tiny.random_model(folder / "draft.gguf", **draft, **shape)
        with (
            as_on_a_gpu(),
            localspec.load(target, path, context=size, threads=1) as model,
        ):
            spec_controller, (costs, _, draft_costs) = (
                engine_of(model).spec_controller,
                replay.GPUS["CUDA-like"],
            )
            spec_controller.curve, spec_controller.records[-1].curve = map(
                GivenCurve, (costs, draft_costs)
            )
            seeded = (MODES[mode] | {"seed": seed} for seed in range(6))
            steps = timed_steps(model.complete(prompt, max_tokens=150, **each) for each in seeded)
        report(label, [step for step in steps if step.rows[-1] == rows])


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
