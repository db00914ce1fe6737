"""localspec against llama-server on a generated model with a built-in MTP head.

The model has a real one's shape and formats, and its head is right about 75% of the time; see
`guessable`. A sweep picks llama-server's two best settings on other prompts, and then all
contenders answer each prompt in turn, as in `race`.
"""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks import guessable
from benchmarks.servers import PEER, Server, our_command, peer_command, started
from localspec.bench.prompts import BenchPrompt
from localspec.bench.race import Trial, run_race
from localspec.bench.summary import OURS, PLAIN, decoding, ratio, whole_request
from localspec.generated.weights import ModelShape

_QWEN35 = {"head_dim": 256, "vocabulary": 248_320, "context": 262_144}
SHAPES = {
    "Qwen3.5-2B": ModelShape("mtp", 24, 2048, 6144, 8, 2, ssm_heads=16, **_QWEN35),
    "Qwen3.5-4B": ModelShape("mtp", 32, 2560, 9216, 16, 4, **_QWEN35),
    "Qwen3.5-9B": ModelShape("mtp", 32, 4096, 12288, 16, 4, **_QWEN35),
    "small": ModelShape("mtp", 4, 1024, 256, 2, 1, vocabulary=16_384, ssm_heads=16),
}
NO_KERNELS, USELESS = f"{OURS}, kernels off", f"{OURS}, useless head"

Commands = dict[str, list[object]]


def ours(target: Path, draft: Path | str = "auto", *flags: str) -> list[object]:
    return [*our_command(target, draft), "--context", 4096, *flags]


def peers(program: str, target: Path, draft: Path | None, settings: Iterable[str]) -> Commands:
    return {f"{PEER} {flags}": peer_command(program, target, draft, flags, 1) for flags in settings}


def speculative(kind: str, lengths: Iterable[int], unsure: Iterable[int]) -> list[str]:
    """llama-server's flags. At the `unsure` lengths it stops when the draft is in doubt."""
    drafting = f"--spec-type {kind} --spec-draft-n-max"
    stopping = (f"{drafting} {length} --spec-draft-p-min 0.75" for length in unsure)
    return ["--spec-type none", *(f"{drafting} {length}" for length in lengths), *stopping]


def race(commands: Commands, prompts: list[BenchPrompt], tokens: int, crowd: int) -> list[Trial]:
    """At most `crowd` servers run at once, and answer in turn."""
    trials, names, servers = [Trial(prompt, {}) for prompt in prompts], list(commands), []
    for first in range(0, len(names), crowd):
        with contextlib.ExitStack() as stack:
            group = []
            for name in names[first:][:crowd]:
                fields = {"speculation": "off"} if name == PLAIN else {}
                group.append(stack.enter_context(started(name, commands[name], **fields)))
            for trial, own in zip(trials, run_race(group, prompts, tokens), strict=True):
                trial.timings.update(own.timings)
        servers += group
    _require_one_text(servers, prompts, tokens)
    return trials


def _require_one_text(servers: list[Server], prompts: list[BenchPrompt], tokens: int) -> None:
    replies = [[server.said[prompt.text] for prompt in prompts] for server in servers]
    for server, own in zip(servers, replies, strict=True):
        if own != replies[0]:
            raise SystemExit(f"{server.name} and {servers[0].name} gave different replies.")
    if len(set("".join(replies[0]).split())) != tokens * len(prompts):
        raise SystemExit("The replies are too short or repeat words. Ask for fewer tokens.")


def speed(trials: list[Trial], name: str) -> float:
    return statistics.geometric_mean(decoding(trial.timings[name]) for trial in trials)


def fastest_peers(trials: list[Trial]) -> list[str]:
    names = (name for name in trials[0].timings if name.startswith(PEER))
    return sorted(names, key=lambda name: -speed(trials, name))


def print_table(trials: list[Trial]) -> None:
    """Its ratios are over the fastest llama-server."""
    best = fastest_peers(trials)[0]
    print("| Contender | Tokens a second | Tokens a step | Accepted | Decoding | Whole request |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in trials[0].timings:
        tokens, steps, drafted, accepted = (
            sum(getattr(trial.timings[name], figure) for trial in trials)
            for figure in ("tokens", "steps", "drafted", "accepted")
        )
        cells = [name, f"{speed(trials, name):.1f}", f"{tokens / steps:.2f}"]
        cells += [f"{accepted / drafted:.0%}" if drafted else ""]
        for measure in (decoding, whole_request):
            cells += ["the best" if name == best else ratio(trials, name, best, measure)]
        print("|", *(f"{cell} |" for cell in cells))
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3.5-2B")
    parser.add_argument("--rounds", type=int, choices=range(2, 51), default=8, metavar="2..50")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--flags", action="append", help="of a llama-server, in place of the sweep")
    arguments = parser.parse_args()
    shape, tokens = SHAPES[arguments.shape], arguments.max_tokens
    with tempfile.TemporaryDirectory() as folder:
        target = guessable.target(Path(folder, "target.gguf"), shape)
        useless = guessable.target(Path(folder, "useless.gguf"), shape, right=0)
        print(f"A generated {arguments.shape}, {target.stat().st_size / 1e9:.2f} GB.\n")
        settings = arguments.flags or [
            f"{flags} -fa {flash}"
            for flags in speculative("draft-mtp", (1, 2, 3), (4,))
            for flash in ("off", "on")
        ]
        theirs = peers(arguments.llama_server, target, None, settings)
        if not arguments.flags:
            trials = race(theirs, guessable.prompts(2, arguments.rounds), tokens // 2, crowd=4)
            print_table(trials)
            theirs = {name: theirs[name] for name in fastest_peers(trials)[:2]}
        commands = {
            OURS: ours(target),
            NO_KERNELS: ours(target, "auto", "--kernels", "off"),
            USELESS: ours(useless, "built-in"),  # Named, or it might be left out.
            PLAIN: ours(target, "none"),
        } | theirs
        trials = race(commands, guessable.prompts(arguments.rounds), tokens, len(commands))
    print_table(trials)
    for name in (OURS, USELESS):
        print(f"{name}, over {PLAIN}: {ratio(trials, name, PLAIN, decoding)}")


if __name__ == "__main__":
    main()
