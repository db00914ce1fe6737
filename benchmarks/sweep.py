"""Finds llama-server's best flags for a target, on a few of the built-in prompts."""

import argparse
import contextlib
from pathlib import Path

import localspec
from localspec.bench.prompts import read_prompts
from localspec.bench.race import run_race
from localspec.bench.servers import llama_server
from localspec.bench.summary import decoding, ratio
from localspec.options import request_options

SETTINGS = [
    f"{speculation} -fa {flash}"
    for flash in ("off", "on")
    for speculation in (
        "--spec-type none",
        *(f"--spec-draft-n-max {n}" for n in (1, 2, 3, 5)),
        *(f"--spec-draft-n-max {n} --spec-draft-p-min 0.75" for n in (3, 7)),
        *(f"--spec-type ngram-{mode}" for mode in ("simple", "mod", "map-k")),
        "--spec-type draft-simple,ngram-mod --spec-draft-n-max 3 --spec-draft-p-min 0.75",
    )
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--flags", action="append", help="a setting to try, in place of all")
    arguments = parser.parse_args()
    prompts = [p for p in read_prompts() if p.id in ("own-1", "own-3", "own-5", "own-7", "own-11")]
    greedy = request_options({"temperature": 0})
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(localspec.load(arguments.model, arguments.draft, context=512))
        servers = [
            stack.enter_context(llama_server(arguments.llama_server, model, greedy, flags.split()))
            for flags in arguments.flags or SETTINGS
        ]
        trials = run_race(servers, prompts, arguments.max_tokens)
    for server in servers:
        print(ratio(trials, server.name, servers[0].name, decoding), server.name)


if __name__ == "__main__":
    main()
