"""Records the logits of real models along their replies, so that the planner can be replayed."""

import argparse
import json
from pathlib import Path

import localspec
from localspec.api.model import engine_of
from localspec.bench.prompts import BUILT_IN, read_prompts
from localspec.doctor.models import empty_sequence
from localspec.spec.proposers.draft_model import ATTENTION_SINKS
from localspec.text.input.messages import messages_of
from tests.support.replay import Recording
from tests.support.rescoring import score

# The smallest draft model is also recorded after only so many of the prompt's last tokens.
_WINDOWS = (24, 96, 384)


def record(
    model: localspec.Model, kind: str, text: str, temperature: float, seed: int
) -> Recording:
    engine = engine_of(model)
    prompt = engine.prompts.chat(messages_of(text, None), None).tokens
    reply = model.chat(text, temperature=temperature, seed=seed, max_tokens=96)
    reply.text()
    drafts = [model.context for model in engine.pipeline.models[1:]]
    for draft in drafts:
        if draft.draft_vocab:
            draft.draft_vocab.add(range(draft.vocabulary_size))
    # Of the target's logits, only the token that it chose is needed.
    chosen = [([token], [0.0]) for token in reply.tokens]
    all_rows = [chosen, *(score(empty_sequence(draft), prompt, reply.tokens) for draft in drafts)]
    windows = {
        n: score(empty_sequence(drafts[-1]), prompt[:ATTENTION_SINKS] + prompt[-n:], reply.tokens)
        for n in _WINDOWS
        if n + ATTENTION_SINKS < len(prompt)
    }
    size = engine.target.vocabulary_size
    return Recording(kind, prompt, reply.tokens, temperature, seed, size, all_rows, windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--draft", action="append", required=True, help="the largest first")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    with localspec.load(arguments.model, arguments.draft) as model:
        recordings = [
            vars(record(model, prompt.kind, prompt.text, arguments.temperature, seed))
            for seed, prompt in enumerate(read_prompts(arguments.prompts))
        ]
    arguments.output.write_text(json.dumps(recordings), "utf-8")


if __name__ == "__main__":
    main()
