"""The resident memory that a hybrid's recurrent states take while one chat runs.

It is the process's own memory, which leaves out mapped files. The context's size is fixed, so that
its attention cache is resident from the start and can be subtracted.
"""

import argparse
import contextlib
import random
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

import localspec
from benchmarks.common import generated
from localspec.api.model import engine_of
from localspec.backend.context.llama_context import LlamaContext

MIB = 1 << 20


def resident() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def in_new_context(model: localspec.Model) -> int:
    """What a second context like the model's takes for one token, without its attention cache."""
    engine, before = engine_of(model), resident()
    estimate = engine.plan.target.memory_request.estimate
    with contextlib.closing(LlamaContext(engine.target.weights, engine.target.settings)) as context:
        context.sequences[0].feed([0], 0)  # Our kernels leave a state's pages until it is used.
        return resident() - before - (estimate.cache_bytes - estimate.state_bytes)


def chat(model: localspec.Model, turns: int, characters: int) -> Iterator[int]:
    """Yields the resident memory at each event. As with reasoning, each reply is rewritten."""
    draws, messages = random.Random(0), []
    for _ in range(turns):
        text = "".join(draws.choices(string.ascii_lowercase, k=characters))
        messages.append({"role": "user", "content": text})
        for _ in model.chat(messages, max_tokens=24, temperature=0).events():
            yield resident()
        messages.append({"role": "assistant", "content": "Here is the answer."})


def measure(model: localspec.Model, turns: int, characters: int) -> None:
    engine = engine_of(model)
    if not (states := engine.plan.target.memory_request.estimate.kv_spec.states):
        raise SystemExit(f"{model.name} has no recurrent states. Choose a hybrid.")
    in_context, loaded = in_new_context(model), resident()
    # This prompt is too short for a checkpoint.
    model.chat("a", max_tokens=64, temperature=0).text()
    engine.forget()
    warm = engine.thread.call(resident)
    in_chat = max(chat(model, turns, characters)) - warm
    rows = {
        "One state": states.size,
        "A new context, less its attention cache": in_context,
        "What the chat adds at its peak: checkpoints and the prompt cache": in_chat,
        "Both together": in_context + in_chat,
        "What a first short reply adds: trees' rows, logits and buffers": warm - loaded,
    }
    for title, size in rows.items():
        print(f"{size / MIB:6.0f} MiB  {title}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="generated:qwen3.5-4b")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--characters", type=int, default=600, help="the length of each message")
    parser.add_argument("--kernels", choices=("auto", "off"), default="auto")
    generated.add_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, draft = arguments.model, "auto"
        if arguments.model in generated.PAIRS:
            target, head = generated.pair_of(arguments, Path(folder))
            draft = str(head or "built-in")
        context = arguments.turns * (arguments.characters + 64) + 256
        with localspec.load(
            target, draft, context=context, gpu_layers=0, kernels=arguments.kernels
        ) as model:
            measure(model, arguments.turns, arguments.characters)


if __name__ == "__main__":
    main()
