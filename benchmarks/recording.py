"""Records what real models say along a reply, so that the planner can be replayed against it."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import localspec
from localspec.api.model import engine_of
from localspec.backend.interface import KVSequence
from localspec.bench.prompts import BUILT_IN, read_prompts
from localspec.sampling.logits import top
from localspec.text.input.messages import messages_of
from tests.support.slots import bare_slot, logits_along

Row = tuple[list[int], list[float]]
_KEPT_LOGITS = 16


@dataclass(frozen=True)
class Recording:
    """`rows[model][i]` has the best ids and logits for `reply[i]`; the target comes first."""

    kind: str
    prompt: list[int]
    reply: list[int]
    temperature: float
    seed: int
    vocabulary_size: int
    rows: list[list[Row]]


def load(path: Path) -> list[Recording]:
    return [Recording(**fields) for fields in json.loads(path.read_text())]


def score(slot: KVSequence, prompt: list[int], reply: list[int]) -> list[Row]:
    rows = []
    for part in logits_along(slot, prompt, reply[:-1]):
        best = [top(logits, _KEPT_LOGITS) for logits in part]
        rows += [(ids.tolist(), logits.round(3).tolist()) for ids, logits in best]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--draft", action="append", required=True, help="largest first")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    recordings = []
    with localspec.load(arguments.model, arguments.draft) as model:
        engine = engine_of(model)
        target, heat = engine.target, arguments.temperature
        for seed, prompt in enumerate(read_prompts(arguments.prompts)):
            tokens = engine.prompts.chat(messages_of(prompt.text, None), None).tokens
            reply = model.chat(
                prompt.text,
                temperature=heat,
                seed=seed,
                max_tokens=arguments.max_tokens,
                speculation="lookup",
            )
            reply.text()
            for draft in engine.drafts:
                if draft.draft_vocab:
                    draft.draft_vocab.add(range(draft.context.vocabulary_size))
            contexts = [target, *(draft.context for draft in engine.drafts)]
            rows = [score(bare_slot(context), tokens, reply.tokens) for context in contexts]
            size = target.vocabulary_size
            recordings.append(Recording(prompt.kind, tokens, reply.tokens, heat, seed, size, rows))
    arguments.output.write_text(json.dumps([vars(recording) for recording in recordings]))


if __name__ == "__main__":
    main()
