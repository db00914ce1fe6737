"""The share of a reply's time that goes to its grammar, for a tool call, GBNF and a schema."""

import argparse
import statistics
import time
from unittest import mock

import localspec
from localspec.backend.grammar.matcher import GrammarMatcher
from localspec.sampling.sampler import Sampler

FILE = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
    "required": ["path", "content"],
}
TASK = "Write a Python module that sorts a list in three ways, to the file sorting.py."
CASES = {
    "none": {},
    "tool call": {"tools": [{"name": "write", "parameters": FILE}], "tool_choice": "required"},
    "GBNF": {"grammar": 'root ::= "```python\\n" [^`]+ "```"'},
    "schema": {"json_schema": FILE},
}


def measure(model: localspec.Model, **options) -> tuple[float, float, float, float]:
    """Tokens a second, a draw's microseconds, the draws' share, and that of whole rows in them."""
    draw, allows, seconds, whole = Sampler.draw, GrammarMatcher.allows, [], []

    def timed(sampler, row):
        began = time.perf_counter()
        token = draw(sampler, row)
        seconds.append(time.perf_counter() - began)
        return token

    def counted(matcher, ids):
        whole.append(ids is None)
        return allows(matcher, ids)

    with (
        mock.patch.object(Sampler, "draw", timed),
        mock.patch.object(GrammarMatcher, "allows", counted),
    ):
        reply = model.chat(TASK, **options)
        reply.text()
    stats, spent = reply.stats, sum(seconds[1:])
    each = 1e6 * spent / (len(seconds) - 1)
    return stats.tokens_per_second, each, spent / stats.decode_seconds, sum(whole) / len(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("grammar     temperature  tokens/s  µs a draw  share of time  whole rows")
    with localspec.load(arguments.model) as model:
        for temperature in (0, 0.8):
            for name, case in CASES.items():
                options = case | {"temperature": temperature, "max_tokens": arguments.tokens}
                rounds = [measure(model, seed=n, **options) for n in range(arguments.rounds)]
                speed, each, share, whole = map(statistics.median, zip(*rounds, strict=True))
                print(
                    f"{name:12}{temperature:11}{speed:10.1f}{each:11.0f}{share:15.1%}{whole:12.1%}"
                )


if __name__ == "__main__":
    main()
