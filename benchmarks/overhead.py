"""The time that a step spends outside llama.cpp's passes."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import llama_cpp

import localspec
from localspec.api.model import engine_of
from localspec.bench.prompts import read_prompts
from localspec.decoding.loop import Decoder
from localspec.options import RequestOptions
from localspec.planning.speculator import Speculator
from tests.support import tiny
from tests.support.planning import FixedCurve

MODES: dict[str, RequestOptions] = {
    "plain": {"temperature": 0, "speculation": "off"},
    "greedy": {"temperature": 0},
    "sampled": {"seed": 1},
}


def step_seconds(replies: list[localspec.Reply]) -> tuple[float, float]:
    """The mean time of a step, and of its part outside llama.cpp. Prompts are left out."""
    decode, step, inside, steps = llama_cpp.llama_decode, Decoder.step, [], []

    def timed_decode(*arguments):
        began, status = time.perf_counter(), decode(*arguments)
        inside.append(time.perf_counter() - began)
        return status

    def timed_step(decoder, lanes, cells):
        inside.clear()
        counts, began = all(lane.plan for lane in lanes), time.perf_counter()
        results = step(decoder, lanes, cells)
        whole = time.perf_counter() - began
        steps.extend([(whole, whole - sum(inside))] * counts)
        return results

    with (
        mock.patch.object(llama_cpp, "llama_decode", timed_decode),
        mock.patch.object(Decoder, "step", timed_step),
    ):
        for reply in replies:
            reply.text()
    whole, outside = (sum(each) / len(steps) for each in zip(*steps, strict=True))
    return whole, outside


def plan_as(copy: Speculator, original: Speculator) -> None:
    """Makes a tiny pair plan steps of the size that the real one does."""
    for ours, theirs in ((copy, original), (copy.records[-1], original.records[-1])):
        ours.curve = FixedCurve(1, 1)
        ours.curve.state[:-2] = theirs.curve.times(200)[: ours.curve.rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    arguments = parser.parse_args()
    prompts = [prompt.text for prompt in read_prompts()[::3]]
    steps = {}
    with localspec.load(arguments.model) as model, tempfile.TemporaryDirectory() as folder:
        real = engine_of(model).speculator
        for mode, options in MODES.items():
            engine_of(model).forget()
            replies = [model.chat(prompt, max_tokens=64, **options) for prompt in prompts]
            steps[mode], outside = step_seconds(replies)
            print(f"{model.name}, {mode}: {outside * 1e3:.2f} ms, {outside / steps[mode]:.1%}")
        shape = {"tokens": tiny.large_vocabulary(150_000), "context": 41_000, "layers": 1}
        shape["sharpness"] = 24  # As sure of itself as a real model, so that drafts are verified.
        target = tiny.random_model(Path(folder, "target.gguf"), **shape)
        draft = tiny.random_model(Path(folder, "draft.gguf"), noise=0.05, **shape)
        long_prompt = ("".join(prompts) * 100)[:40_000]
        with localspec.load(target, draft, context=41_000, disk_cache=0) as large:
            plan_as(engine_of(large).speculator, real)
            for label, prompt in (("short", prompts[0]), ("40,000-token", long_prompt)):
                for mode, options in MODES.items():
                    reply = large.complete(prompt, max_tokens=400, **options)
                    outside = step_seconds([reply])[1]
                    print(
                        f"150,000 tokens, {label} prompt, {mode}: {outside * 1e3:.2f} ms at",
                        f"{1 + reply.stats.drafted / reply.stats.steps:.1f} rows a step,",
                        f"{outside / steps[mode]:.1%} of the real step",
                    )


if __name__ == "__main__":
    main()
