"""Resident memory over 1,000 requests and 50 loads."""

import argparse

import psutil

import localspec
from localspec.bench.prompts import read_prompts


def show(label: str) -> None:
    print(f"{label}: {psutil.Process().memory_info().rss / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    arguments = parser.parse_args()
    words = " ".join(prompt.text for prompt in read_prompts()).split()
    with localspec.load(arguments.model, arguments.draft) as model:
        for number in range(1, 1001):
            prompt = " ".join(words[number % 300 :][:4])
            schema = {"type": "string"} if number % 10 == 0 else None
            model.complete(prompt, max_tokens=6, seed=number, json_schema=schema).text()
            if number % 200 == 0 or number == 100:
                show(f"{number} requests")
    for number in range(1, 51):
        with localspec.load(arguments.model, arguments.draft) as model:
            model.chat("Hi", max_tokens=4).text()
        if number % 10 == 0 or number == 1:
            show(f"{number} loads")


if __name__ == "__main__":
    main()
