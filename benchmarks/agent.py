"""An agent's exchange with localspec and with llama-server, and what a tool's grammar costs.

The system prompt holds functions of this project, and each turn reports on the last edit and asks
for another function to be written out changed. Every reply has the same number of tokens, as the
end token is banned, and goes into its own server's next prompt. The servers take turns.
"""

import argparse
import ast
import contextlib
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import localspec
from benchmarks.servers import PEER, Server, our_command, peer_command, started
from localspec.backend.interface import shared_length
from localspec.bench.summary import OURS
from localspec_registry import library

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
TOOL = {
    "name": "write_file",
    "description": "Writes a file.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
    },
}


@dataclass(frozen=True)
class Function:
    path: str
    name: str
    source: str


@dataclass(frozen=True)
class Turn:
    seconds: float
    prompt: int
    cached: int
    tokens: int
    text: str


def functions_for(model: localspec.Model, tokens: int) -> list[Function]:
    """Functions of middling length with different names, until they have so many tokens."""
    root, found = Path(localspec.__file__).parent, {}
    for path in sorted(root.rglob("*.py")):
        text = path.read_text()
        for node in ast.parse(text).body:
            source = isinstance(node, ast.FunctionDef) and ast.get_source_segment(text, node)
            if source and 350 < len(source) < 700:
                found[node.name] = Function(path.relative_to(root).as_posix(), node.name, source)
            if source and len(model.tokenize(system_prompt(list(found.values())))) >= tokens:
                return list(found.values())
    raise SystemExit("The project has too few functions for such a prompt.")


def system_prompt(functions: list[Function]) -> str:
    return RULES + "\n\n".join(f"{f.path}\n```python\n{f.source}\n```" for f in functions)


def take_turn(server: Server, messages: list[dict], fields: dict) -> Turn:
    began = time.perf_counter()
    response = server.client.post("/v1/chat/completions", json={"messages": messages} | fields)
    seconds, body = time.perf_counter() - began, response.raise_for_status().json()
    usage, text = body["usage"], body["choices"][0]["message"]["content"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(seconds, usage["prompt_tokens"], cached, usage["completion_tokens"], text)


def exchange(
    servers: list[Server], functions: list[Function], count: int, fields: dict
) -> dict[str, list[Turn]]:
    chats = {s.name: [{"role": "system", "content": system_prompt(functions)}] for s in servers}
    turns: dict[str, list[Turn]] = {server.name: [] for server in servers}
    for number in range(count):
        function = functions[number * len(functions) // count]
        result = f"The edit was applied. pytest: {120 + number} passed in 4.{number}s.\n\n"
        request = f"In {function.path}, rename the function {function.name} to renamed_{number}."
        for server in servers[:: -1 if number % 2 else 1]:
            chat = chats[server.name]
            chat.append({"role": "user", "content": result * bool(number) + request})
            turns[server.name].append(turn := take_turn(server, chat, fields))
            chat.append({"role": "assistant", "content": turn.text})
    return turns


def report(turns: dict[str, list[Turn]]) -> None:
    seconds = {name: sum(turn.seconds for turn in own) for name, own in turns.items()}
    for name, own in turns.items():
        shares = " ".join(f"{turn.cached / turn.prompt:.1%}" for turn in own[1:])
        same = sum(a.text == b.text for a, b in zip(own, turns[OURS], strict=True))
        print(
            f"{name}\n  {seconds[name]:.1f} s, of which the first turn {own[0].seconds:.1f} s;",
            f"read {sum(t.prompt - t.cached for t in own)} tokens and wrote",
            f"{sum(t.tokens for t in own)}; {same} of {len(own)} replies are {OURS}'s",
            f"\n  reused: {shares}",
        )
    least = min(turn.cached / turn.prompt for turn in turns[OURS][1:])
    best = min(value for name, value in seconds.items() if name != OURS)
    print(f"The least share reused after the first turn: {least:.1%} (the aim is over 95%)")
    print(f"Time over {PEER}'s best: {seconds[OURS] / best:.2f} (the aim is at most 0.6)")


def timed(reply: localspec.Reply, start: int, end: float) -> float:
    """The seconds a token, over the steps that lie between those two counts of tokens."""
    steps = (event for event in reply.events() if isinstance(event, localspec.Step))
    marks = [(step.stats.tokens, time.perf_counter()) for step in steps]
    (first, began), *_, (last, ended) = [mark for mark in marks if start <= mark[0] <= end]
    return (ended - began) / (last - first)


def grammar_cost(model: localspec.Model, function: Function, tokens: int, rounds: int) -> None:
    """Sets a forced call against the same text, continued from its start with no grammar."""
    request = f"Write this to {function.path}:\n\n{function.source}"
    options = {"temperature": 0, "tools": [TOOL], "tool_choice": "required", "max_tokens": tokens}
    call = model.chat(request, **options)
    prompt = list(call._generation.session.request.text)
    call.text()

    def free(start: int) -> localspec.Reply:
        limit = len(call.tokens) - start
        return model.complete(prompt + call.tokens[:start], temperature=0, max_tokens=limit)

    # The longest stretch in which the grammar changes no token.
    stretches, start = [], 0
    while start < len(call.tokens):
        same = 0
        for _ in (reply := free(start)).events():
            same = shared_length(reply.tokens, call.tokens[start:])
            if same < len(reply.tokens):
                reply.cancel()
        stretches.append((same, start))
        start += same + 1
    length, start = max(stretches)
    logs = []
    for _ in range(rounds):
        bound = timed(model.chat(request, **options), start + 1, start + length)
        logs.append(math.log(bound / timed(free(start), 1, length)))
    mean, margin = statistics.fmean(logs), 2 * statistics.stdev(logs) / math.sqrt(rounds)
    low, cost, high = (1 - math.exp(-each) for each in (mean - margin, mean, mean + margin))
    print(
        f"A tool's grammar costs {cost:.1%} of the speed ({low:.1%} to {high:.1%}),",
        f"over {length} tokens (the aim is under 5%)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server")
    parser.add_argument("--draft", required=True, help="the one that `pull` installs")
    parser.add_argument("--flags", action="append", help="of a llama-server, in place of ours")
    parser.add_argument("--system-tokens", type=int, default=3000)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=8, help="of timing the grammar")
    arguments = parser.parse_args()
    installed = library.scan()
    target, draft = (library.resolve(n, installed).path for n in (arguments.model, arguments.draft))
    with localspec.load(target, draft, context=CONTEXT) as model:
        functions = functions_for(model, arguments.system_tokens)
        grammar_cost(model, functions[0], 2 * arguments.max_tokens, arguments.rounds)
    commands = {OURS: [*our_command(target, draft), "--context", CONTEXT]}
    for flags in arguments.flags or SETTINGS:
        command = peer_command(arguments.llama_server, target, draft, flags, 1)
        commands[f"{PEER} {flags}"] = [*command, "-c", CONTEXT]
    fields = {"temperature": 0, "max_tokens": arguments.max_tokens, "ignore_eos": True}
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(started(*each)) for each in commands.items()]
        report(exchange(servers, functions, arguments.turns, fields))


if __name__ == "__main__":
    main()
