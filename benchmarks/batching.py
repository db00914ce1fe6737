"""Four replies at once, against the same four in turn and against llama-server with four slots.

A group's speed is all its tokens over the time from the first request to the last token, so it
includes the prompts. Every contender is a server that sees each prompt once.
"""

import argparse
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from benchmarks.servers import PEER, Server, our_command, peer_command, started
from localspec.bench.prompts import read_prompts
from localspec_registry import library

GROUP, TOKENS = 4, 96


def speed(server: Server, prompts: list[str], at_once: int) -> float:
    with ThreadPoolExecutor(at_once) as pool:
        began = time.perf_counter()
        tokens = sum(timing.tokens for timing in pool.map(server.run, prompts, repeat(TOKENS)))
        return tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--flags", action="append", required=True, help="of a llama-server")
    arguments = parser.parse_args()
    target, draft = (library.resolve(name).path for name in (arguments.model, arguments.draft))
    serve, prompts = our_command(target, draft), [prompt.text for prompt in read_prompts()]
    openings = [
        (started("plain, in turn", serve, speculation="off"), 1),
        (started("plain, at once", serve, speculation="off"), GROUP),
        (started("localspec, at once", serve), GROUP),
    ]
    for flags in arguments.flags:
        command = peer_command(arguments.llama_server, target, draft, flags, GROUP)
        openings.append((started(f"{PEER} {flags}", command), GROUP))
    with contextlib.ExitStack() as stack:
        contenders = [(stack.enter_context(opening), at_once) for opening, at_once in openings]
        speeds: dict[str, list[float]] = {server.name: [] for server, _ in contenders}
        for server, _ in contenders:
            server.run("Name three rivers.", 8)
        for number in range(groups := len(prompts) // GROUP):
            for server, at_once in contenders[:: -1 if number % 2 else 1]:
                speeds[server.name].append(speed(server, prompts[number::groups], at_once))
    for name, each in speeds.items():
        groups = ", ".join(f"{value:.1f}" for value in each)
        print(f"{name}: {statistics.geometric_mean(each):.1f} tokens/s ({groups})")


if __name__ == "__main__":
    main()
