"""The stage that races plain decoding with llama-server's, both through their servers."""

import dataclasses
import statistics

from benchmarks import servers
from benchmarks.gpu import pairs
from benchmarks.gpu.workplace import Workplace
from localspec.bench.prompts import read_prompts
from localspec.bench.race import Trial, run_race
from localspec.bench.summary import OURS, decoding, ratio

MODES = {"greedy": {}, "sampled": {"temperature": 0.8, "seed": 1}}


def run(place: Workplace, pair: str) -> None:
    count, tokens = (2, 16) if place.small else (6, 128)
    # A generated model reads a token for each byte.
    prompts = sorted(read_prompts(), key=lambda prompt: len(prompt.text))[:count]
    target, draft = pairs.paths(place, pair)
    ours = [*servers.our_command(target, "none"), "--context", 4096]
    theirs = servers.peer_command(place.llama_server, target, draft, "--spec-type none", 1)
    contenders = {OURS: (ours, {"speculation": "off"}), servers.PEER: (theirs, {})}
    trials = {mode: [Trial(prompt, {}) for prompt in prompts] for mode in MODES}
    # One at a time, since a laptop's card has no room for both.
    for name, (command, fields) in contenders.items():
        with servers.started(name, command) as server:
            for mode, options in MODES.items():
                asking = dataclasses.replace(server, fields=fields | options)
                series = run_race([asking], prompts, tokens)
                for trial, own in zip(trials[mode], series, strict=True):
                    trial.timings.update(own.timings)
    print(f"## Plain decoding: {target.stem}\n")
    print(f"| Tokens a second | {OURS} | {servers.PEER} | Ratio |\n|---|--:|--:|--:|")
    for mode, series in trials.items():
        speeds = (
            statistics.geometric_mean(decoding(trial.timings[name]) for trial in series)
            for name in contenders
        )
        print(f"| {mode} |", *(f"{speed:.1f} |" for speed in speeds), end=" ")
        print(f"{ratio(series, OURS, servers.PEER, decoding)} |")
