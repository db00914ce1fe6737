"""Records what a release offers and stores: `python tests/releases/record.py FOLDER`.

Run it with that release's code on the path. `test_releases.py` holds later code to the record.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import httpx2
import typer

import localspec
from localspec.settings.values import ChatSettings, Preset
from localspec.settings.writer import allow_tool, save_preset
from localspec_registry.library import index
from localspec_tui import hints
from localspec_tui.chat.chat import Chat
from localspec_tui.chat.commands import COMMANDS
from localspec_tui.chat.export import export
from localspec_tui.chat.history import History, history_path
from localspec_tui.chat.message import Attachment, Call
from localspec_tui.cli.commands import make_app
from tests.support import tiny
from tests.support.processes import localspec_command, started

HOME_MARK = "{home}"
SETTINGS = """\
version = 2
model = "fox:f32"
read_ahead = false

[load]
draft = "none"
context = 300
kv_type = "f32"

[chat]
system = "Sois bref, s'il te plaît"
temperature = 0.5
speculation = "lookup"

[mcp.notes]
command = "notes"
args = ["--quiet"]
"""
# The release answers the first two, and later code the rest.
BATCH = ['{"id": 7, "prompt": "Un"}', '"Deux"', '{"prompt": "Trois", "seed": 3}', '"Deux"']
BATCH_FLAGS = ["--max-tokens", 6, "--temperature", 0, "--system", "Be brief"]


def make_models(home):
    """The same files each time, down to their dates."""
    for name, layers in (("fox", 8), ("cub", 2)):
        path = home / "models" / name / f"{name}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        os.utime(tiny.random_model(path, layers=layers), (1e9, 1e9))
        yield f"{name}:f32", path


def signature(function):
    """Facts that a caller can rely on. A keyword's position is not one."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.POSITIONAL_ONLY):
            yield f"{each.name} at {position}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{each.name}={'' if each.default is each.empty else repr(each.default)}"


def python_facts():
    for name in localspec.__all__:
        yield name
        thing = getattr(localspec, name)
        if inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
            yield from (f"{name}({fact})" for fact in signature(thing))
        if inspect.isclass(thing) and issubclass(thing, Exception):
            bases = (base.__name__ for base in thing.__mro__[1:-2])
            yield from (f"{name} is a {base}" for base in bases)
        elif inspect.isclass(thing):
            for member, value in vars(thing).items():
                if not member.startswith("_") or member.endswith(("iter__", "enter__")):
                    yield f"{name}.{member}"
                    facts = signature(value) if inspect.isfunction(value) else ()
                    yield from (f"{name}.{member}({fact})" for fact in facts)
    for kind in ("RequestOptions", "LoadOptions"):
        yield from (f"{kind}: {key}" for key in getattr(localspec.options, kind).__annotations__)


def command_facts():
    top = typer.main.get_command(make_app())
    for name, command in {"localspec": top, **top.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"{name} {each.name} at {at}" for at, each in enumerate(arguments))
        for each in (each for each in command.params if each not in arguments):
            takes = "" if each.is_flag else " VALUE..." if each.multiple else " VALUE"
            yield from (f"{name} {flag}{takes}" for flag in (*each.opts, *each.secondary_opts))
    yield from (f"chat /{name}" for name in COMMANDS)


def keys(prefix, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}.{key}"
            yield from keys(f"{prefix}.{key}", inner)
    for inner in value if isinstance(value, list) else ():
        yield from keys(prefix, inner)


def json_facts(scratch):
    """Needs the models of `make_models` in the library."""
    prompts = scratch / "prompts.jsonl"
    prompts.write_text('{"turns": ["Hi"]}\n{"turns": ["Bye"]}\n')
    for label, arguments in {
        "run": ["run", "fox:f32", "Hi", "--max-tokens", 3],
        "list": ["list"],
        "catalog": ["catalog"],
        "pair": ["pair", "fox:f32"],
        "pair of two": ["pair", "fox:f32", "cub:f32"],
        "bench": ["bench", "fox:f32", "--max-tokens", 4, "--prompts", prompts],
    }.items():
        done = localspec_command(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        yield from keys(label, json.loads(done.stdout))
    with started("serve", "fox:f32", "--port", 0) as process:
        url = httpx2.URL(process.stderr.readline().split()[-1].decode())
        for route in ("/health", "/v1/models", "/absent"):
            yield from keys(route, httpx2.get(url.join(route)).json())
        for route, body in {
            "/v1/completions": {"prompt": "Hi"},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
        }.items():
            body |= {"max_tokens": 9, "temperature": 0}
            yield from keys(route, httpx2.post(url.join(route), json=body, timeout=60).json())
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            lines = httpx2.post(url.join(route), json=body, timeout=60).text.split("\n")
            chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
            yield from keys(f"{route} streamed", chunks)


def store_chat(home):
    with contextlib.closing(History(history_path())) as history:
        chat = Chat(history, ChatSettings("Be brief", {"seed": 1, "speculation": 3}), "fox:f32")
        for role, text in (("user", "Héllo"), ("assistant", "Hi"), ("user", "Otters?")):
            chat.add(role, text)
        chat.add("user", "Badgers?", position=2)
        answer = chat.add("assistant", "They dig.")
        answer.reasoning, answer.finish, answer.usage = "Hmm", "stop", "3 tokens"
        history.update(answer)
        history.prefer("theme", "nord")
        for name in ("exported.json", "exported.md"):
            export(chat, home / name)
        chat = Chat(history, ChatSettings(), "fox:f32")
        chat.add("user", "Sum it", attached=[Attachment("a.txt", "1 line", {"a.txt": "2 + 3"})])
        answer = chat.add("assistant", "")
        answer.calls, answer.model = [Call("c1", "add", '{"a": 2, "b": 3}', "done", "5")], "fox:f32"
        history.update(answer)
        export(chat, home / "exported with calls.json")


def store_settings(home):
    (home / "settings.toml").write_text(SETTINGS, "utf-8")
    save_preset("terse", Preset("cub:f32", "Terse", {"top_k": 3}, {"parallel": 2}))
    allow_tool("notes", "search")


def run_batch(home, lines):
    source, results = home / "batch.jsonl", home / "results.jsonl"
    source.write_text("".join(f"{line}\n" for line in lines))
    return localspec_command("run", "fox:f32", "--batch", source, "--output", results, *BATCH_FLAGS)


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOME"] = os.environ["USERPROFILE"] = scratch
        os.environ["LOCALSPEC_HOME"] = str(home := Path(scratch, "state"))
        for name, path in make_models(home):
            index.add(name, path, "built", "some/repo")
        facts = {*python_facts(), *command_facts(), *json_facts(Path(scratch))}
        with localspec.load("fox:f32") as model:
            model.chat("Hi", max_tokens=300, speculation=3, temperature=0).text()
        hints.is_new("A hint")
        store_chat(home)
        assert run_batch(home, BATCH[:2]).returncode == 0
        store_settings(home)
        for path in home.glob("cache/*.json"):
            path.write_text(path.read_text().replace(str(home), HOME_MARK))
        left_out = shutil.ignore_patterns("models", "*.lock", "*.v1", "batch.jsonl")
        shutil.copytree(home, folder / "home", ignore=left_out)
    (folder / "interface.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
