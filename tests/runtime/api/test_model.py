import asyncio
import copy
import gc
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import localspec
from localspec.api import internal
from localspec.api.model import engine_of
from localspec.loading import profile
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.sequences import longest_sequence


def test_importing_is_light():
    code = "import localspec, sys; print({'llama_cpp', 'numpy', 'textual'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("module", "names"), [(localspec, localspec.__all__), (internal, internal.LAZY_MODULES)]
)
def test_every_name_that_is_imported_lazily_is_there(module, names):
    assert [name for name in names if not hasattr(module, name)] == []


def test_a_reply_is_lazy_and_can_be_read_again(load, files):
    reply = load(files["target"], files["good"]).chat("Hi", max_tokens=20, seed=1)
    assert (reply.tokens, reply.finish_reason, reply.stats.steps) == ([], None, 0)
    assert "".join(reply) == reply.text() == reply.partial_text
    events, stats = list(reply.events()), reply.stats
    assert isinstance(events[0], localspec.Prefill)
    assert events[-1] == localspec.Finish("length", stats)
    assert stats.tokens == len(reply.tokens) == stats.steps + stats.accepted == 20
    assert stats.acceptance_rate == stats.accepted / stats.drafted


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 1.5}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"stop": 3}, "stop"),
        ({"speculation": "fast"}, "speculation"),
        ({"speculation": 3}, "needs a draft"),
        ({"verify": "trust"}, "verify"),
        ({"json_schema": {}, "grammar": "x"}, "not both"),
        ({"prompt": []}, "at least one"),
        ({"prompt": [{"role": "judge", "content": "x"}]}, "role"),
    ],
)
def test_options_are_checked_at_the_call(load, files, options, told):
    with pytest.raises(localspec.OptionError, match=told):
        load(files["target"]).chat(**{"prompt": "Hi"} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"contxt": 5},
        {"context": 0},
        {"context": "long"},
        {"gpu_reserve": -1},
        {"cpu_experts": "some"},
        {"gpu_layers": "many"},
        {"kv_type": "q1"},
        {"kernels": False},
        {"rpc": "a:1"},
        {"draft": 3},
    ],
)
def test_load_options_are_checked(files, options):
    with pytest.raises(localspec.OptionError):
        localspec.load(files["target"], **options)


def test_explicit_options_win(files):
    options = {"context": 77, "threads": 1, "kv_type": "f32", "flash_attention": False}
    with localspec.load(files["target"], None, **options) as model:
        settings = engine_of(model).plan.target.settings
        assert (model.context, settings.threads, settings.kv_type) == (77, 1, "f32")


@pytest.mark.parametrize(
    ("head", "options", "flash"),
    [
        (64, {}, True),
        (64, {"flash_attention": False}, False),
        (64, {"kernels": "off"}, False),
        (32, {}, False),
        (32, {"flash_attention": True}, True),
        (32, {"kv_type": "q8_0"}, True),
        (32, {"kv_type": "q8_0", "kernels": "off"}, None),
    ],
)
def test_a_cpu_gets_flash_attention_if_it_is_ours_asked_or_needed(tmp_path, head, options, flash):
    path = tiny.random_model(tmp_path / "m.gguf", head=head)
    with localspec.load(path, None, gpu_layers=0, **options) as model:
        assert engine_of(model).target.flash_attention is flash


def test_a_conversation_reuses_its_prefix_in_both_contexts(load, tmp_path):
    path = tiny.scripted_model(tmp_path / "m.gguf", list("Helo"))
    model = load(path, path)
    talk = model.conversation(system="Be brief", speculation=2)
    first = talk.send("One")
    first.text()
    fed, draft = [], engine_of(model).drafts[0].context
    decode = draft._decode
    draft._decode = lambda parts: fed.extend(parts[0].tokens) or decode(parts)
    second = talk.send("Two")
    second.text()
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + 4
    assert 0 < len(fed) < second.stats.prompt_tokens - first.stats.prompt_tokens + 8
    assert [m["role"] for m in talk.messages] == ["system", *["user", "assistant"] * 2]


def test_a_conversation_goes_on_from_saved_messages(load, files):
    model, options = load(files["target"]), {"max_tokens": 5, "seed": 1}
    talk = model.conversation(system="Be brief", **options)
    talk.send("One").text()
    restored = model.conversation(messages=json.loads(json.dumps(talk.messages)), **options)
    assert restored.send("Two").text() == talk.send("Two").text()
    assert restored.messages == talk.messages
    assert len(talk.messages) == 5
    with pytest.raises(localspec.OptionError, match="system prompt once"):
        model.conversation("Be long", messages=talk.messages)
    with pytest.raises(localspec.OptionError, match="list of messages"):
        model.conversation(messages="Hi")


def test_a_change_to_a_conversations_messages_is_refused(load, files):
    talk = load(files["target"]).conversation(system="Be brief")
    for change in (
        lambda: talk.messages.extend([{"role": "user", "content": "Hi"}]),
        lambda: talk.messages.clear(),
        lambda: talk.messages.__delitem__(0),
        lambda: talk.messages[0].update(content="Be long"),
    ):
        with pytest.raises(localspec.OptionError, match=r"conversation\(messages="):
            change()
    for copied in (copy.deepcopy(talk.messages), pickle.loads(pickle.dumps(talk.messages))):
        copied[0]["content"] = "Be long"
        copied.append(copied[0])
    assert talk.messages == [{"role": "system", "content": "Be brief"}]


def test_threads_share_a_model(load, files):
    model = load(files["target"], files["good"])

    def ask(seed):
        return model.complete(f"Prompt {seed}", seed=seed, max_tokens=40).text()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(16))) == [ask(seed) for seed in range(16)]


def test_an_idle_model_keeps_no_threads(files):
    # Only GCC's OpenMP ends its threads with the one that started them. Other pools sleep.
    threads = 2 if sys.platform == "linux" else 1

    def use():
        known = {thread.id for thread in psutil.Process().threads()}

        def none_are_left():
            return {thread.id for thread in psutil.Process().threads()} <= known

        with localspec.load(files["target"], None, threads=threads) as model:
            wait_until(none_are_left)
            assert model.chat("Hi", max_tokens=5, seed=1).text()
            wait_until(none_are_left)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(use).result()


def test_another_threads_abandoned_reply_does_not_block(load, files):
    model = load(files["target"])
    next(iter(model.complete("abandoned")))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: model.complete("x", max_tokens=3).text()).result(60)


class Gate:
    """A drafter that holds a step open until it is let go."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def propose(self, tokens, limit):
        self.entered.set()
        assert self.released.wait(60)
        return []


async def test_asyncio_goes_on_during_a_step(load, files):
    gate = Gate()
    model = load(files["target"], drafters=[gate])
    tasks = [asyncio.create_task(model.chat("Hi", seed=n, max_tokens=9).atext()) for n in range(12)]
    await asyncio.to_thread(gate.entered.wait)
    assert not any(task.done() for task in tasks)
    gate.released.set()
    texts = await asyncio.gather(*tasks)
    assert texts == [model.chat("Hi", seed=n, max_tokens=9).text() for n in range(12)]


async def test_cancelling_a_task_cancels_its_reply(load, files):
    gate = Gate()
    reply = load(files["target"], drafters=[gate]).chat("Hi")
    task = asyncio.create_task(reply.atext())
    await asyncio.to_thread(gate.entered.wait)
    task.cancel()
    await asyncio.wait([task])
    gate.released.set()
    await asyncio.to_thread(reply.text)
    assert reply.finish_reason == "cancelled"
    assert len(reply.tokens) <= 1


def test_use_after_close_raises(load, files):
    model = load(files["target"], files["good"])
    started, unstarted = model.chat("Hi"), model.chat("Hi", json_schema={"type": "object"})
    next(iter(started))
    model.close()
    model.close()
    uses = (started.text, unstarted.text, model.conversation, model.cost_curve)
    for use in (*uses, lambda: model.chat("x"), lambda: model.tokenize("x")):
        with pytest.raises(localspec.ClosedError):
            use()


def test_closing_during_a_step_raises_in_the_reader(load, files):
    gate = Gate()
    model = load(files["target"], drafters=[gate])
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(model.chat("Hi").text)
        gate.entered.wait()
        closing = pool.submit(model.close)
        while not model._engine.thread.closed:
            pass
        gate.released.set()
        closing.result()
        with pytest.raises(localspec.ClosedError):
            reading.result()


def test_a_reply_keeps_its_model_alive(files):
    reply = localspec.load(files["target"], None).chat("Hi", max_tokens=5)
    gc.collect()
    reply.text()
    assert len(reply.tokens) == 5


def test_a_custom_drafter_is_used_and_checked(load, files):
    plain = load(files["target"]).complete("abc", temperature=0, max_tokens=40, speculation="off")
    plain.text()

    class Knows:
        def __init__(self, answer):
            self.answer = answer

        def propose(self, tokens, limit):
            return self.answer[len(tokens) - 3 :]

    model = load(files["target"], drafters=[Knows(plain.tokens)])
    reply = model.complete("abc", temperature=0, max_tokens=40)
    assert reply.text() == plain.text()
    assert reply.stats.steps < 12
    assert "custom" in {event.source for event in reply.events() if type(event) is localspec.Text}
    with pytest.raises(localspec.LocalspecError, match="Knows proposed 99999"):
        load(files["target"], drafters=[Knows([99999] * 9)]).complete("abc").text()


def test_a_prediction_saves_steps(load, tmp_path):
    text = "QWERTYUIOPASDFGHJKLZXCVBNM"
    path = tiny.scripted_model(tmp_path / "m.gguf", list(text))
    helped, alone = load(path).chat("hi", prediction=text), load(path).chat("hi")
    assert helped.text() == alone.text() == text
    assert helped.stats.steps < alone.stats.steps / 4


def test_an_early_prefill_is_reused_and_changes_no_token(load, files):
    model = load(files["target"], files["good"])
    engine, pasted = engine_of(model), "pasted " * 40
    assert internal.prefill(model, pasted + "so far", max_tokens=9).text() == ""
    assert len(longest_sequence(engine.drafts[0].context).tokens) > len(pasted)
    reply = model.chat(pasted + "and the end", seed=1, max_tokens=20)
    assert (
        reply.text()
        == load(files["target"]).chat(pasted + "and the end", seed=1, max_tokens=20).text()
    )
    assert reply.stats.cached_tokens > len(pasted)


def test_the_cost_curve_is_cached(files, monkeypatch, home):
    with localspec.load(files["target"], None) as model:
        measured = model.cost_curve()
    with monkeypatch.context() as patch:
        patch.delattr(profile, "estimate")
        patch.setattr(profile, "spot_check", lambda cached, *_: cached)
        with localspec.load(files["target"], None) as model:
            assert model.cost_curve() == measured
    next((home / "cache").glob("curves*")).write_text("{damaged")
    with localspec.load(files["target"], None) as model:
        assert min(model.cost_curve()) > 0
