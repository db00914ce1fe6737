"""The time that a step spends outside llama.cpp's passes and cache operations."""

import argparse
import tempfile
from pathlib import Path

import localspec
from localspec.api.model import engine_of
from localspec.bench.prompts import read_prompts
from localspec.options import RequestOptions
from localspec.planning.speculator import Speculator
from tests.support import tiny
from tests.support.planning import FixedCurve

MODES: dict[str, RequestOptions] = {
    "plain": {"temperature": 0, "speculation": "off"},
    "greedy": {"temperature": 0},
    "sampled": {"seed": 1},
}


def step_seconds(model: localspec.Model, replies: list[localspec.Reply]) -> tuple[float, float]:
    """The mean time of a step, and of its part outside llama.cpp. Prompts are left out."""
    decoder = engine_of(model).decoder
    total = outside = steps = 0.0
    for reply in replies:
        before = None
        for event in reply.events():
            if isinstance(event, localspec.Step):
                speculator = decoder.speculator
                drafting = speculator.draft_seconds - speculator.draft_prompt_seconds
                inside = decoder.target.seconds + drafting
                if before is not None:
                    total += event.seconds
                    outside += event.seconds - (inside - before)
                    steps += 1
                before = inside
    return total / steps, outside / steps


def plan_as(copy: Speculator, original: Speculator) -> None:
    """Makes a tiny pair plan steps of the size that the real one does."""
    curves = [original.curve, original.levels[0].model.curve]
    target, draft = fixed = [FixedCurve(1, 1), FixedCurve(1, 1)]
    for ours, theirs in zip(fixed, curves, strict=True):
        ours.state[:-2] = theirs.times(200)
    copy.curve, copy.levels[0].model.curve = target, draft


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    arguments = parser.parse_args()
    prompts = [prompt.text for prompt in read_prompts()[::3]]
    steps = {}
    with localspec.load(arguments.model) as model, tempfile.TemporaryDirectory() as folder:
        real = engine_of(model).decoder.speculator
        for mode, options in MODES.items():
            real.forget_text()
            replies = [model.chat(prompt, max_tokens=64, **options) for prompt in prompts]
            steps[mode], outside = step_seconds(model, replies)
            print(f"{model.name}, {mode}: {outside * 1e3:.2f} ms, {outside / steps[mode]:.1%}")
        shape = {"tokens": tiny.large_vocabulary(150_000), "context": 41_000, "layers": 1}
        shape["sharpness"] = 24  # As sure of itself as a real model, so that drafts are verified.
        target = tiny.random_model(Path(folder, "target.gguf"), **shape)
        draft = tiny.random_model(Path(folder, "draft.gguf"), noise=0.05, **shape)
        long_prompt = ("".join(prompts) * 100)[:40_000]
        with localspec.load(target, draft, context=41_000) as large:
            plan_as(engine_of(large).decoder.speculator, real)
            for label, prompt in (("short", prompts[0]), ("40,000-token", long_prompt)):
                for mode, options in MODES.items():
                    engine_of(large).decoder.speculator.successors.clear()
                    reply = large.complete(prompt, max_tokens=400, **options)
                    outside = step_seconds(large, [reply])[1]
                    print(
                        f"150,000 tokens, {label} prompt, {mode}: {outside * 1e3:.2f} ms at",
                        f"{1 + reply.stats.drafted / reply.stats.steps:.1f} rows a step,",
                        f"{outside / steps[mode]:.1%} of the real step",
                    )


if __name__ == "__main__":
    main()
