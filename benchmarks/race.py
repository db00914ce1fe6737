"""The headline figures: localspec against llama-server, both through their servers.

Every contender is a process with a cache of its own, gets the same chat requests in turn, and is
timed by this client's clock. Decoding runs from the first token to the last, so it includes a
draft's reading of the prompt wherever that comes after the first token.
"""

import argparse
import contextlib
import dataclasses
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.servers import PEER, our_command, peer_command, started
from localspec.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from localspec.bench.race import Trial, run_race
from localspec.bench.summary import OURS, PLAIN, decoding, first_token, ratio, whole_request
from localspec_registry import library


def lengthened(prompts: list[BenchPrompt], words: int) -> list[BenchPrompt]:
    """Each prompt after its own stretch of this project's manual."""
    pages = sorted(Path(__file__).parent.parent.glob("docs/*.md"))
    text = " ".join(page.read_text() for page in pages if page.stem != "performance").split()
    return [
        dataclasses.replace(
            prompt,
            text="Some notes:\n{}\n\nNow something else. {}".format(
                " ".join((text * 9)[number * words :][:words]), prompt.text
            ),
        )
        for number, prompt in enumerate(prompts)
    ]


def report(trials: list[Trial]) -> None:
    names = list(trials[0].timings)
    for name in names:
        speed = statistics.geometric_mean(t.timings[name].tokens_per_second for t in trials)
        print(f"{name}: {speed:.1f} tokens/s")
    pairs = [(OURS, name) for name in names if name != OURS]
    pairs += [(PLAIN, name) for name in names if name.startswith(PEER) and PLAIN in names]
    for ours, theirs in pairs:
        worst = min(decoding(t.timings[ours]) / decoding(t.timings[theirs]) for t in trials)
        print(
            f"{ours} over {theirs}: decoding {ratio(trials, ours, theirs, decoding)},",
            f"at worst {worst:.2f}×; first token {ratio(trials, ours, theirs, first_token)};",
            f"whole request {ratio(trials, ours, theirs, whole_request)}",
        )
    for trial in trials:
        speeds = (f"{timing.tokens_per_second:5.1f}" for timing in trial.timings.values())
        print(f"{trial.prompt.id:>8} {trial.prompt.kind:16}", *speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server")
    parser.add_argument("--draft", required=True, help="the one that `pull` installs")
    parser.add_argument("--flags", action="append", required=True, help="of a llama-server")
    parser.add_argument("--also", action="append", default=[], help="NAME=COMMAND of a server")
    parser.add_argument("--no-plain", action="store_true")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--every", type=int, default=1, help="use every n-th prompt")
    parser.add_argument("--preamble", type=int, default=0, help="words before each prompt")
    parser.add_argument("--busy", action="store_true", help="keep one core busy meanwhile")
    parser.add_argument("--json", type=Path, help="where to keep the timings")
    arguments = parser.parse_args()
    installed = library.scan()
    target, draft = (library.resolve(n, installed).path for n in (arguments.model, arguments.draft))
    serve = our_command(target, draft)
    commands = {OURS: serve} | ({} if arguments.no_plain else {PLAIN: serve})
    for flags in arguments.flags:
        commands[f"{PEER} {flags}"] = peer_command(arguments.llama_server, target, draft, flags, 1)
    commands |= {n: shlex.split(c) for n, _, c in (also.partition("=") for also in arguments.also)}
    prompts = read_prompts(arguments.prompts)[:: arguments.every]
    with contextlib.ExitStack() as stack:
        servers = []
        for name, command in commands.items():
            fields = {"speculation": "off"} if name == PLAIN else {}
            servers.append(stack.enter_context(started(name, command, **fields)))
        if arguments.busy:
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        asked = lengthened(prompts, arguments.preamble) if arguments.preamble else prompts
        trials = run_race(servers, asked, 96)
    if arguments.json:
        arguments.json.write_text(json.dumps([dataclasses.asdict(trial) for trial in trials]))
    report(trials)


if __name__ == "__main__":
    main()
