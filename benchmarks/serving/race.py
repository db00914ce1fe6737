"""This benchmark races localspec against llama-server, and gives the headline figures.

Every contender is a server with an empty cache, sees each prompt once, and is timed by this
client's clock. Decoding runs from the first token to the last, so it includes a draft's prefill
wherever that comes after the first token.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import gguf
import numpy as np

import localspec
from benchmarks.common import generated
from benchmarks.common.servers import ServedModels, ServerSpec, installed_pair, running
from benchmarks.serving.report import BASELINE, Replies, fastest_llama_servers, print_report
from localspec.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from localspec.bench.race import Trial, run_race
from localspec.bench.summary import CONTROL, OURS, PLAIN, mean_speed

_SWEEP_PROMPTS = ("own-1", "own-3", "own-5", "own-7", "own-11")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a name, a file, or one of {', '.join(generated.PAIRS)}")
    parser.add_argument("llama_server", nargs="?", type=Path, help="the program, if it is to race")
    parser.add_argument("--draft", help="a draft model or a head, unless one is built in")
    generated.add_arguments(parser)
    add = parser.add_argument_group("contenders").add_argument
    add("--flags", action="append", default=[], help="add a llama-server with these flags")
    add("--sweep", action="store_true", help="add llama-server's best two of many settings")
    add("--baseline", type=Path, metavar="PROGRAM", help="add another checkout's `localspec`")
    add("--our-flags", action="append", default=[], help="add a localspec with these flags")
    add("--robustness", action="store_true", help="add sampling, a useless draft and a control")
    add("--no-plain", action="store_true", help="leave out localspec without speculation")
    add = parser.add_argument_group("conditions").add_argument
    add("--prompts", type=Path, default=BUILT_IN, help="a file in Spec-Bench's format")
    add("--every", type=positive, default=1, help="use every n-th prompt")
    add("--max-tokens", type=positive, default=96)
    add("--preamble", type=positive, help="put this many words before each prompt")
    add("--concurrency", type=positive, default=1, help="send this many prompts at once")
    add("--busy", action="store_true", help="keep one core busy meanwhile")
    add("--max-servers", type=positive, help="where memory is short, run only this many at once")
    add("--json", type=Path, help="write all the timings to this file")
    arguments = parser.parse_args()
    if (arguments.flags or arguments.sweep) and not arguments.llama_server:
        parser.error("--flags and --sweep need the path of llama-server.")
    if arguments.robustness and arguments.no_plain:
        parser.error("--robustness compares with plain decoding. Leave out --no-plain.")
    if arguments.robustness and not (arguments.draft or arguments.model in generated.PAIRS):
        parser.error("--robustness needs a --draft, of which it makes a useless copy.")
    return arguments


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def localspec_servers(
    arguments: argparse.Namespace, models: ServedModels, folder: Path
) -> list[ServerSpec]:
    specs = [models.localspec(OURS)]
    plain = replace(models.localspec(PLAIN, "--draft none"), fields={"speculation": "off"})
    if not arguments.no_plain:
        specs.append(plain)
        if models.parallel > 1:
            command = [*plain.command, "--parallel", 1]
            specs.append(replace(plain, name=f"{PLAIN}, one at a time", command=command))
    if arguments.baseline:
        specs.append(models.localspec(BASELINE, program=arguments.baseline))
    specs += [models.localspec(f"{OURS} {flags}", flags) for flags in arguments.our_flags]
    if arguments.robustness:
        if arguments.model in generated.PAIRS:
            target, draft = generated.write_pair(folder, arguments.model, generated.USELESS)
        else:
            assert models.draft
            target, draft = models.target, shuffled_copy(models.draft, folder)
        useless = replace(models, target=target, draft=draft)
        specs += [
            replace(plain, name=CONTROL),
            replace(specs[0], name=f"{OURS}, sampled", fields={"temperature": None, "seed": 1}),
            # A built-in head must be named, or localspec might leave it out.
            useless.localspec(f"{OURS}, useless draft", "" if draft else "--draft built-in"),
        ]
    return specs


def shuffled_copy(draft: Path, folder: Path) -> Path:
    """Copies a draft and shuffles its embeddings, so that it costs as much but is never right."""
    copy = Path(shutil.copy(draft, folder))
    for tensor in gguf.GGUFReader(copy, "r+").tensors:
        if tensor.name == "token_embd.weight":
            np.random.default_rng(0).shuffle(tensor.data)
            return copy
    sys.exit(f"{draft.name} has no embeddings to shuffle. Give --robustness a draft model.")


def sweep(arguments: argparse.Namespace, models: ServedModels) -> list[ServerSpec]:
    """Returns llama-server's two fastest settings on a few short replies."""
    modes = [f"--spec-type {mode}" for mode in ("none", "ngram-simple", "ngram-mod", "ngram-map-k")]
    for kind in models.spec_types():
        lengths = (3, 7, 11, 15) if kind == "draft-dflash" else (1, 2, 3, 5)
        modes += [f"--spec-type {kind} --spec-draft-n-max {n}" for n in lengths]
        for kinds, n in ((kind, 3), (kind, 7), (f"{kind},ngram-mod", 3)):
            modes.append(f"--spec-type {kinds} --spec-draft-n-max {n} --spec-draft-p-min 0.75")
    settings = [f"{mode} -fa {flash}" for flash in ("off", "on") for mode in modes]
    specs = [models.llama_server(arguments.llama_server, flags) for flags in settings]
    if arguments.model in generated.PAIRS:
        prompts = generated.prompts(2, skip=8)
    else:
        prompts = [prompt for prompt in read_prompts() if prompt.id in _SWEEP_PROMPTS]
    max_tokens, max_servers = min(48, arguments.max_tokens), arguments.max_servers or 4
    trials, _ = race(specs, prompts[:: arguments.every], max_tokens, max_servers, models.parallel)
    ranking = fastest_llama_servers(trials)
    for name in ranking:
        print(f"- {mean_speed(trials, name):.1f} tokens/s in the sweep: {name}", flush=True)
    return [spec for spec in specs if spec.name in ranking[:2]]


def with_preambles(prompts: list[BenchPrompt], n_words: int) -> list[BenchPrompt]:
    """Puts a different stretch of this project's manual before each prompt."""
    pages = sorted(Path(__file__).parents[2].glob("docs/*.md"))
    words = " ".join(p.read_text("utf-8") for p in pages if p.stem != "performance").split()
    longer = []
    for number, prompt in enumerate(prompts):
        notes = " ".join(words[(number * n_words + i) % len(words)] for i in range(n_words))
        text = f"Some notes:\n{notes}\n\nNow something else. {prompt.text}"
        longer.append(replace(prompt, text=text))
    return longer


def race(
    specs: list[ServerSpec],
    prompts: list[BenchPrompt],
    max_tokens: int,
    max_servers: int,
    concurrency: int,
) -> tuple[list[Trial], Replies]:
    """Races the servers in groups of `max_servers`. Only those of one group take turns."""
    trials, replies = [Trial(prompt, {}) for prompt in prompts[::concurrency]], {}
    for start in range(0, len(specs), max_servers):
        with running(specs[start : start + max_servers]) as servers:
            results = run_race(servers, prompts, max_tokens, concurrency=concurrency)
        for trial, result in zip(trials, results, strict=True):
            trial.timings.update(result.timings)
        for server in servers:
            replies[server.name] = [server.replies[prompt.text] for prompt in prompts]
    return trials, replies


def check_generated_replies(replies: Replies, max_tokens: int) -> None:
    """A generated model has one right reply, and a repeat in it would flatter n-gram drafting."""
    for name, texts in replies.items():
        if texts != replies[OURS]:
            sys.exit(f"{name} and {OURS} gave different replies.")
    if len(set("".join(replies[OURS]).split())) != max_tokens * len(replies[OURS]):
        sys.exit("The replies are too short or repeat words. Ask for fewer tokens.")


def main() -> None:
    arguments = parse_arguments()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.model in generated.PAIRS:
            pair, context = generated.pair_of(arguments, folder), 4096
            prompts = generated.prompts(8)[:: arguments.every]
        else:
            pair, context = installed_pair(arguments.model, arguments.draft), None
            prompts = read_prompts(arguments.prompts)[:: arguments.every]
        if arguments.preamble:
            prompts = with_preambles(prompts, arguments.preamble)
        if arguments.busy:
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        models = ServedModels(*pair, context, arguments.concurrency)
        specs = localspec_servers(arguments, models, folder)
        if arguments.sweep:
            specs += sweep(arguments, models)
        elif arguments.llama_server and not arguments.flags:
            specs.append(models.llama_server(arguments.llama_server, ""))
        specs += [models.llama_server(arguments.llama_server, flags) for flags in arguments.flags]
        # The sweep may have chosen a setting that was also given.
        specs = list({spec.name: spec for spec in specs}.values())
        max_servers = arguments.max_servers or len(specs)
        trials, replies = race(specs, prompts, arguments.max_tokens, max_servers, models.parallel)
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(trial) for trial in trials]), "utf-8")
    print_report(trials, replies)
    if arguments.model in generated.PAIRS:
        check_generated_replies(replies, arguments.max_tokens)


if __name__ == "__main__":
    try:
        main()
    except localspec.LocalspecError as error:
        sys.exit(str(error))
