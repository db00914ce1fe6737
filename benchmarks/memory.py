"""Resident memory over many requests from 20 clients that hang up at random, and many loads.

Other flags go to `serve`. Mapped files are counted apart: a model's embedding table is read from
its file as tokens first occur, and the system can take those pages back at any time.
"""

import argparse
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import psutil

import localspec
from benchmarks.servers import Server, our_command, started
from localspec.bench.prompts import read_prompts
from localspec_registry import library

CLIENTS, SHOWN = 20, 500
WORDS = " ".join(prompt.text for prompt in read_prompts()).split()


def show(label: str, pid: int | None = None) -> None:
    process = psutil.Process(pid)
    memory, files = process.memory_info(), process.num_fds()
    mapped = getattr(memory, "shared", 0)  # Only Linux tells.
    own = f"{(memory.rss - mapped) / 1e6:.1f} MB and {mapped / 1e6:.1f} MB of mapped files"
    print(f"{label}: {own}, {files} open files", flush=True)


def ask(server: Server, seed: int) -> None:
    """About half of the clients leave before the end."""
    chance = random.Random(seed)
    prompt = " ".join(WORDS[chance.randrange(300) :][: chance.randint(2, 12)])
    body = {"prompt": prompt, "max_tokens": 8, "seed": seed, "stream": True}
    body |= {} if seed % 10 else {"grammar": "root ::= [a-z ]+"}
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        list(itertools.islice(response.raise_for_status().iter_lines(), chance.randrange(36)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft", help="or none")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--loads", type=int, default=50)
    arguments, flags = parser.parse_known_args()
    target = library.resolve(arguments.model).path
    draft = None if arguments.draft == "none" else library.resolve(arguments.draft).path
    command = [*our_command(target, draft or "none"), *flags]
    with started("localspec", command) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for done in range(0, arguments.requests, SHOWN):
            list(pool.map(ask, itertools.repeat(server), range(done, done + SHOWN)))
            show(f"{done + SHOWN} requests", server.pid)
    for number in range(1, arguments.loads + 1):
        with localspec.load(target, draft) as model:
            model.chat("Hi", max_tokens=4).text()
        if number % 10 == 0 or number == 1:
            show(f"{number} loads")


if __name__ == "__main__":
    main()
