"""This benchmark times a coding agent's conversation with localspec and with llama-server.

The system prompt holds functions of this project, and each turn reports on the last edit and asks
for another. Every reply has the same number of tokens, as the end token is banned, and goes into
its own server's next prompt. The servers take turns.
"""

import argparse
import ast
import time
from dataclasses import dataclass
from pathlib import Path

import localspec
from benchmarks.common.servers import LLAMA_SERVER, ServedModels, installed_pair, running
from localspec.bench.servers import ServerContender
from localspec.bench.summary import OURS

_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 16"
SETTINGS = [
    f"{_NGRAMS} -fa on",
    f"{_NGRAMS} -fa off",
    "--spec-type ngram-mod -fa off",
    "--spec-type draft-simple,ngram-simple --spec-draft-n-max 3 --spec-draft-p-min 0.75 -fa off",
    "--spec-type none -fa off",
]
CONTEXT = 8192
RULES = "You are a coding agent. Answer a request for an edit with the whole new function.\n\n"


@dataclass(frozen=True)
class Function:
    """A Function is the source of one of this project's functions."""

    path: str
    name: str
    source: str


@dataclass(frozen=True)
class Turn:
    """A Turn is one timed request, with its counts of prompt, cached and generated tokens."""

    seconds: float
    prompt: int
    cached: int
    tokens: int
    text: str


def functions_for(server: ServerContender, n_tokens: int) -> list[Function]:
    """Collects functions of middling length until the system prompt has `n_tokens`."""
    root, found = Path(localspec.__file__).parent, {}
    for path in sorted(root.rglob("*.py")):
        text = path.read_text("utf-8")
        for node in ast.parse(text).body:
            if not isinstance(node, ast.FunctionDef):
                continue
            source = ast.get_source_segment(text, node) or ""
            if 350 < len(source) < 700:
                found[node.name] = Function(path.relative_to(root).as_posix(), node.name, source)
                body = {"content": system_prompt(list(found.values()))}
                response = server.client.post("/tokenize", json=body).raise_for_status()
                if len(response.json()["tokens"]) >= n_tokens:
                    return list(found.values())
    raise SystemExit("The project has too few functions for such a prompt.")


def system_prompt(functions: list[Function]) -> str:
    return RULES + "\n\n".join(f"{f.path}\n```python\n{f.source}\n```" for f in functions)


def take_turn(server: ServerContender, messages: list[dict[str, str]], max_tokens: int) -> Turn:
    request = {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True, **server.fields}
    began = time.perf_counter()
    response = server.client.post("/v1/chat/completions", json=request)
    seconds, body = time.perf_counter() - began, response.raise_for_status().json()
    usage, text = body["usage"], body["choices"][0]["message"]["content"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(seconds, usage["prompt_tokens"], cached, usage["completion_tokens"], text)


def converse(
    servers: list[ServerContender], functions: list[Function], count: int, max_tokens: int
) -> dict[str, list[Turn]]:
    chats = {s.name: [{"role": "system", "content": system_prompt(functions)}] for s in servers}
    turns: dict[str, list[Turn]] = {server.name: [] for server in servers}
    for number in range(count):
        function = functions[number * len(functions) // count]
        request = f"In {function.path}, rename the function {function.name} to renamed_{number}."
        if number:
            result = f"The edit was applied. pytest: {120 + number} passed in 4.{number}s."
            request = f"{result}\n\n{request}"
        for server in reversed(servers) if number % 2 else servers:
            chat = chats[server.name]
            chat.append({"role": "user", "content": request})
            turns[server.name].append(turn := take_turn(server, chat, max_tokens))
            chat.append({"role": "assistant", "content": turn.text})
    return turns


def report(turns: dict[str, list[Turn]]) -> None:
    seconds = {name: sum(turn.seconds for turn in own) for name, own in turns.items()}
    for name, own in turns.items():
        shares = " ".join(f"{turn.cached / turn.prompt:.1%}" for turn in own[1:])
        same = sum(a.text == b.text for a, b in zip(own, turns[OURS], strict=True))
        print(
            f"{name}\n  {seconds[name]:.1f} s, of which the first turn {own[0].seconds:.1f} s;",
            f"prefilled {sum(t.prompt - t.cached for t in own)} tokens and decoded",
            f"{sum(t.tokens for t in own)}; {same} of {len(own)} replies are {OURS}'s",
            f"\n  reused: {shares}",
        )
    least = min(turn.cached / turn.prompt for turn in turns[OURS][1:])
    best = min(value for name, value in seconds.items() if name != OURS)
    print(f"The least share reused after the first turn: {least:.1%} (the aim is over 95%)")
    print(f"Time over {LLAMA_SERVER}'s best: {seconds[OURS] / best:.2f} (the aim is at most 0.6)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--flags", action="append", help="race these flags, not the default sets")
    parser.add_argument("--system-tokens", type=int, default=3000)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    models = ServedModels(*installed_pair(arguments.model, arguments.draft), CONTEXT)
    specs = [models.localspec(OURS)]
    specs += [models.llama_server(arguments.llama_server, f) for f in arguments.flags or SETTINGS]
    with running(specs) as servers:
        functions = functions_for(servers[0], arguments.system_tokens)
        report(converse(servers, functions, arguments.turns, arguments.max_tokens))


if __name__ == "__main__":
    main()
