"""Resident memory over many requests from 20 clients that hang up at random, and 50 loads."""

import argparse
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import psutil

import localspec
from benchmarks.servers import Server, our_command, started
from localspec.bench.prompts import read_prompts
from localspec_registry import library

CLIENTS = 20
WORDS = " ".join(prompt.text for prompt in read_prompts()).split()


def show(label: str, pid: int | None = None) -> None:
    process = psutil.Process(pid)
    memory, files = process.memory_info().rss / 1e6, process.num_fds()
    print(f"{label}: {memory:.0f} MB, {files} open files", flush=True)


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
    parser.add_argument("draft")
    parser.add_argument("--requests", type=int, default=1000)
    arguments = parser.parse_args()
    pair = [library.resolve(name).path for name in (arguments.model, arguments.draft)]
    with started("localspec", our_command(*pair)) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for done in range(0, arguments.requests, 100):
            list(pool.map(ask, itertools.repeat(server), range(done, done + 100)))
            show(f"{done + 100} requests", server.pid)
    for number in range(1, 51):
        with localspec.load(*pair) as model:
            model.chat("Hi", max_tokens=4).text()
        if number % 10 == 0 or number == 1:
            show(f"{number} loads")


if __name__ == "__main__":
    main()
