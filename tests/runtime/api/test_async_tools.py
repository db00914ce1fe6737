import asyncio
import threading

import pytest

import localspec
from localspec.text.input.default_templates import CHATML
from tests.support.calling import calling_model


@pytest.fixture
def caller(load, tmp_path):
    return load(calling_model(tmp_path / "m.gguf"))


@pytest.fixture
def endless_caller(load, tmp_path):
    return load(calling_model(tmp_path / "m.gguf", template=CHATML))


async def add(a: int, b: float):
    await asyncio.sleep(0)
    return a + b


def test_run_awaits_a_function(caller):
    talk = caller.conversation(tools=[add], tool_choice="required")
    assert talk.run("Add").text() == "It is five."
    assert talk.messages[2]["content"] == "5.0"


def test_run_keeps_one_loop_and_closes_it(endless_caller):
    loops = []

    async def add(a: int, b: int):
        loops.append(asyncio.get_running_loop())

    endless_caller.conversation(tools=[add]).run("Add", rounds=2)
    assert loops == [loops[0]] * 2
    assert loops[0].is_closed()


async def test_run_inside_a_loop_names_arun_before_it_sends(caller):
    talk = caller.conversation(tools=[add])
    with pytest.raises(localspec.OptionError, match="arun"):
        talk.run("Add")
    assert talk.messages == []


async def test_arun_awaits_on_the_callers_loop(endless_caller):
    loops = []

    async def add(a: int, b: int):
        loops.append(asyncio.get_running_loop())

    reply = await endless_caller.conversation(tools=[add]).arun("Add", rounds=2)
    assert (reply.finish_reason, loops) == ("tool_calls", [asyncio.get_running_loop()] * 2)


async def test_arun_runs_a_plain_function_on_a_thread(caller):
    def add(a: int, b: int):
        return threading.current_thread() is threading.main_thread()

    talk = caller.conversation(tools=[add], tool_choice="required")
    assert (await talk.arun("Add")).partial_text == "It is five."
    assert talk.messages[2]["content"] == "false"


async def test_a_functions_exception_and_a_cancellation_pass_through_arun(caller):
    entered = asyncio.Event()

    async def add(a: int, b: int):
        if entered.is_set():
            return a / 0
        entered.set()
        await asyncio.Event().wait()

    talk = caller.conversation(tools=[add])
    task = asyncio.create_task(talk.arun("Add"))
    await entered.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    with pytest.raises(ZeroDivisionError):
        await talk.arun("Add")
