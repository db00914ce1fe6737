"""The headline figures: localspec against its own plain decoding and against llama-server.

Each prompt also has one guest: sampling on half of them, and on a quarter each a useless draft and
a second plain run that shows the noise.
"""

import argparse
import contextlib
import dataclasses
import json
import shlex
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np

import localspec
from localspec.bench.peer import llama_server
from localspec.bench.prompts import OWN, read_prompts
from localspec.bench.series import Contender, Ours, Trial, run_series
from localspec.bench.summary import (
    ALL,
    CONTROL,
    OURS,
    PLAIN,
    decoding,
    first_token,
    ratio,
    whole_request,
)
from localspec.model import engine_of
from localspec.options import Options

SAMPLED, USELESS = "sampled", "useless draft"


def spoil(draft: Path, folder: str) -> Path:
    """A copy of the draft with its embeddings shuffled: as dear as before, and never right."""
    copy = Path(shutil.copy(draft, folder))
    tensors = gguf.GGUFReader(copy, "r+").tensors
    rows = next(tensor.data for tensor in tensors if tensor.name == "token_embd.weight")
    rows[:] = rows[np.random.default_rng(0).permutation(len(rows))]
    rows.flush()
    return copy


def report(trials: list[Trial]) -> None:
    names = list(dict.fromkeys(name for trial in trials for name in trial.timings))
    for name in names:
        speeds = [t.timings[name].tokens_per_second for t in trials if name in t.timings]
        print(
            f"{name}: {np.exp(np.log(speeds).mean()):.1f} tok/s,",
            f"{ratio(trials, name, PLAIN, decoding)} plain;",
            f"whole request {ratio(trials, name, PLAIN, whole_request)};",
            f"first token {ratio(trials, name, PLAIN, first_token)} as soon",
        )
    for name in names:
        if name.startswith("llama-server"):
            ratios = (ratio(trials, OURS, name, speed) for speed in (decoding, whole_request))
            print("Against {}: decoding {}, whole request {}".format(name, *ratios))
    for kind in [*dict.fromkeys(trial.prompt.kind for trial in trials), ALL]:
        print(
            f"{kind}: decoding {ratio(trials, OURS, PLAIN, decoding, kind)},",
            f"whole request {ratio(trials, OURS, PLAIN, whole_request, kind)}",
        )
    print(f"{SAMPLED} over greedy: {ratio(trials, SAMPLED, OURS, decoding)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--flags", action="append", default=[], help="for one more llama-server")
    parser.add_argument("--draft", default="smollm2:135m-q4_0")
    parser.add_argument("--prompts", type=Path, default=OWN)
    parser.add_argument("--json", type=Path, help="where to keep the timings and cost curves")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(localspec.load(arguments.model, arguments.draft))
        engine = engine_of(model)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        shuffled = spoil(engine.plan.drafts[0].model.path, folder)
        spoiled = stack.enter_context(localspec.load(arguments.model, shuffled))
        servers = [
            stack.enter_context(
                llama_server(arguments.llama_server, model, Options(temperature=0), flags)
            )
            for flags in [[], *map(shlex.split, arguments.flags)]
        ]
        plain = Ours(PLAIN, model, {"temperature": 0, "speculation": "off"})
        ours = Ours(OURS, model, {"temperature": 0})
        sampled = Ours(SAMPLED, model, {"seed": 1})
        useless = Ours(USELESS, spoiled, {"temperature": 0})
        control = dataclasses.replace(plain, name=CONTROL)
        guests = [sampled, useless, sampled, control]
        prompts, trials = read_prompts(arguments.prompts), []
        # Those that are compared run next to each other, as the machine's speed drifts.
        for turn, guest in enumerate(guests):
            contenders: list[Contender] = [guest, plain, ours, *reversed(servers)]
            trials += run_series(contenders, prompts[turn :: len(guests)], 96)
        curves = [model.cost_curve(), *(draft.curve.times(200) for draft in engine.drafts)]
    if arguments.json:
        kept = {"curves": curves, "trials": [dataclasses.asdict(trial) for trial in trials]}
        arguments.json.write_text(json.dumps(kept))
    report(trials)


if __name__ == "__main__":
    main()
