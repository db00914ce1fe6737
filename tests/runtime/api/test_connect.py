"""A connected model does what a loaded one does."""

import asyncio
import dataclasses
import gc
import inspect
import threading
from pathlib import Path

import pydantic
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.api.remote.model import ConnectedModel
from localspec.backend.model.quantise import quantise
from localspec.settings.values import settings_path
from localspec_registry import convert
from localspec_registry.progress import ignore
from tests.support import encoders, tiny, vision
from tests.support.calling import calling_model
from tests.support.own_server import own_server
from tests.support.planning import EXACT
from tests.support.processes import wait_until
from tests.support.serving import WEATHER, caller

PLAIN = {"speculation": "off", "seed": 1, "max_tokens": 6}
_CLOCK = dict.fromkeys(("tokens_per_second", "first_token_seconds", "decode_seconds"), 0.0)


class City(pydantic.BaseModel):
    name: str


@pytest.fixture
def pool():
    with own_server() as (pool, _):
        yield pool


@pytest.fixture
def both(pool):
    """The model as `load` gives it, and as `connect` does."""
    models = []

    def both(path):
        models.extend([localspec.load(path, None, **EXACT), localspec.connect(path)])
        return models[-2:]

    yield both
    for model in models:
        model.close()


def untimed(value):
    """The value without its times. Calls get random ids."""
    if isinstance(value, localspec.Reply):
        return [*map(untimed, value.events()), untimed(value.stats), value.dropped, value.notices]
    if isinstance(value, localspec.Stats):
        return dataclasses.replace(value, **_CLOCK)
    if isinstance(value, localspec.Step):
        value = dataclasses.replace(value, seconds=0.0)
    if hasattr(value, "stats"):
        return dataclasses.replace(value, stats=untimed(value.stats))
    return dataclasses.replace(value, id="") if hasattr(value, "id") else value


def outcome(use, model):
    try:
        result = untimed(use(model))
    except localspec.LocalspecError as error:
        return type(error), str(error), vars(error)
    return type(result), result, getattr(result, "token_counts", None)


def closed(model):
    model.close()
    return {name: outcome(use, model)[0] for name, use in USES.items() if name != "close"}


USES = {
    "name": lambda model: model.name,
    "drafts": lambda model: model.drafts,
    "context": lambda model: model.context,
    "device": lambda model: model.device,
    "capabilities": lambda model: model.capabilities,
    "chat": lambda model: model.chat("Hi é\ud800", "Be brief", logprobs=2, **PLAIN),
    "complete": lambda model: model.complete([5, 6], logit_bias={7: 3.0}, stop=["zz"], **PLAIN),
    "conversation": lambda model: model.conversation("Be brief", **PLAIN).send("Hi"),
    "embed": lambda model: model.embed(["one", "two"]),
    "rerank": lambda model: model.rerank("one", ["two", "three"]),
    "tokenize": lambda model: model.tokenize("Hi<|im_end|>", special=True),
    "detokenize": lambda model: model.detokenize((40, 41)),
    "cost_curve": lambda model: len(model.cost_curve()),
    "close": closed,
}


def test_every_public_member_is_compared_and_has_the_same_signature():
    def members(kind):
        public = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
        return {name: inspect.signature(getattr(m, "fget", m)) for name, m in public.items()}

    assert members(localspec.Model).keys() == USES.keys()
    assert members(ConnectedModel) == members(localspec.Model)


def test_every_member_gives_what_a_loaded_models_does(both, files):
    own, connected = both(files["target"])
    for name, use in USES.items():
        assert outcome(use, connected) == outcome(use, own), name


@pytest.mark.parametrize("classes", [0, 1], ids=["embedder", "reranker"])
def test_so_does_a_model_that_cannot_write(both, tmp_path, classes):
    checkpoint = encoders.write_bert(tmp_path / "bert", classes=classes)
    [path] = convert.build(checkpoint, tmp_path / "bert.gguf", "f16", "bert", ignore, quantise)
    own, connected = both(path)
    for name in USES.keys() - {"close"}:
        assert outcome(USES[name], connected) == outcome(USES[name], own), name


def test_errors_are_the_same_and_come_at_once(both, files):
    own, connected = both(files["target"])
    faults = [
        (localspec.ContextError, lambda model: model.chat("word " * 2000)),
        (localspec.GrammarError, lambda model: model.chat("Hi", grammar="root ::= (")),
        (localspec.GrammarError, lambda model: model.chat("Hi", json_schema={"const": int})),
        (localspec.OptionError, lambda model: model.chat("Hi", temperatur=1)),
        (localspec.OptionError, lambda model: model.chat("Hi", tools=[{"name": "a b"}])),
        (localspec.OptionError, lambda model: model.chat("Hi", images=[vision.picture(0)])),
        (localspec.OptionError, lambda model: model.chat("Hi", speculation=3)),
        (localspec.OptionError, lambda model: model.complete("Hi", suffix="there")),
        (localspec.OptionError, lambda model: model.detokenize([-1])),
    ]
    for kind, use in faults:
        assert outcome(use, connected) == outcome(use, own)
        assert outcome(use, connected)[0] is kind
    with pytest.raises(localspec.OptionError, match="only text, numbers"):
        connected.tokenize(object())
    assert connected.chat("Hi", **PLAIN).text()


def test_reasoning_calls_and_dropped_turns(both, tmp_path):
    own, connected = both(caller(tmp_path / "m.gguf"))
    turns = [{"role": role, "content": "x" * 300} for role in ["user", "assistant"] * 5 + ["user"]]
    replies = [
        model.chat(turns, tools=[WEATHER], truncate=True, speculation="off")
        for model in (own, connected)
    ]
    assert untimed(replies[1]) == untimed(replies[0])
    assert (replies[1].reasoning, replies[1].tool_calls[0].arguments) == ("Hmm", {"city": "Oslo"})
    assert replies[1].dropped


def test_images_and_files_are_read_in_the_callers_folder(both, tmp_path, monkeypatch):
    own, connected = both(vision.write_model(tmp_path / "seeing", "qwen2vl"))
    monkeypatch.chdir(tmp_path)
    Path("a.png").write_bytes(vision.picture(1))
    replies = [model.chat("Hi", images=["a.png"], **PLAIN) for model in (own, connected)]
    assert untimed(replies[1]) == untimed(replies[0])
    assert replies[1].stats.prompt_tokens > connected.chat("Hi").stats.prompt_tokens + 30


async def test_functions_run_in_the_callers_process(pool, tmp_path):
    calls = []

    async def add(a: int, b: int) -> int:
        calls.append((a, b))
        return a + b

    with localspec.connect(calling_model(tmp_path / "m.gguf")) as model:
        reply = await model.conversation(tools=[add]).arun("Add them")
        assert (str(reply), calls) == ("It is five.", [(2, 3)])


def test_a_preset_and_a_parsed_reply(pool, tmp_path):
    path = tiny.scripted_model(tmp_path / "m.gguf", ['{"name"', ': "Évora', '"}'])
    settings_path().parent.mkdir(exist_ok=True)
    preset = f"version = 2\n[presets.p]\nmodel = '{path}'\ncontext = 300\n"
    settings_path().write_text(preset, "utf-8")
    chosen = localspec.preset("p")
    with localspec.connect(chosen.model, **chosen.load) as model:
        assert model.context == 300
        assert model.chat("Hi", json_schema=City, **chosen.options).parsed == City(name="Évora")


def test_a_cancelled_reply_ends_where_it_stands_with_the_text_held_back(both, tmp_path):
    def cancelled(model):
        reply = model.chat("Hi", stop="bx", speculation="off")
        for _ in reply.events():
            if len(reply.tokens) == 2:
                break
        reply.cancel()
        return reply

    own, connected = map(cancelled, both(tiny.scripted_model(tmp_path / "m.gguf", list("abcdef"))))
    assert (connected.finish_reason, connected.partial_text) == ("cancelled", "a")
    assert untimed(connected) == untimed(own)
    assert connected.text() == "ab"


async def test_a_reply_that_is_left_frees_the_server(pool, tmp_path):
    path = tiny.scripted_model(tmp_path / "m.gguf", list("ab"), loop=True, context=4096)
    model = localspec.connect(path)
    [entry] = pool.entries

    def is_idle():
        return not (entry.users or engine_of(entry.model).scheduler.requests)

    async def read(reply):
        async for _ in reply:
            begun.set()
            await asyncio.Event().wait()

    begun = asyncio.Event()
    task = asyncio.create_task(read(model.chat("Hi")))
    await begun.wait()
    assert not is_idle()
    task.cancel()
    del task
    await asyncio.to_thread(wait_until, lambda: gc.collect() is None or is_idle())

    unread = model.chat("Hi")
    assert entry.users
    del unread
    wait_until(is_idle)

    next(iter(held := model.chat("Hi")))
    model.close()
    wait_until(is_idle)
    with pytest.raises(localspec.ClosedError):
        held.text()


async def test_many_replies_share_one_connection(both, files):
    own, connected = both(files["target"])
    prompts = [f"Prompt {number}" for number in range(12)]
    threads = threading.active_count()
    replies = [connected.complete(prompt, **PLAIN) for prompt in prompts]
    assert threading.active_count() < threads + len(prompts)
    texts = await asyncio.gather(*(reply.atext() for reply in replies))
    assert texts == [own.complete(prompt, **PLAIN).text() for prompt in prompts]
