"""The server's private port: who gets in, which model they get, and where their prompts go."""

import contextlib
import dataclasses
import itertools
import socket
import threading
from pathlib import Path

import pytest

import localspec
from localspec.api import internal
from localspec.api.remote import instances, wire
from localspec.api.remote.connection import ServerConnection
from localspec.engine.cache import disk
from localspec.server import pool as pools
from localspec.server.pool import ModelPool
from localspec.server.private_listener import PrivateListener
from localspec_registry.library import index
from tests.support import tiny
from tests.support.own_server import own_server
from tests.support.planning import EXACT
from tests.support.processes import wait_until
from tests.support.systems import is_private
from tests.support.texts import finished, noise


@pytest.fixture(autouse=True)
def installed(tmp_path):
    for name, text in {"a:f32": "ABC", "b:f32": "XYZ"}.items():
        index.add(name, tiny.scripted_model(tmp_path / f"{text}.gguf", list(text)), "imported")


def cached(reply):
    return finished(reply).stats.cached_tokens


def test_without_a_server_the_error_says_how_to_start_one():
    with pytest.raises(localspec.ServerError, match="localspec serve --detach"):
        localspec.connect("a:f32")


def test_only_the_key_of_the_users_private_file_opens_the_port():
    api_key = "k" * 64
    with own_server(key=api_key) as (pool, _):
        [server], [file] = instances.running(), instances.folder().glob("*.json")
        assert is_private(file)
        assert is_private(file.parent)
        opening = wire.pack(0, "open", ("a:f32", str(localspec.list_models()[0].path), {}))
        browser = "POST / HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: text/plain\r\n\r\n{}    "
        for first in api_key, server.port.server_key, browser, "":
            with socket.create_connection(("127.0.0.1", server.port.number), 60) as link:
                link.sendall(first.encode() + opening.ljust(64))
                with contextlib.suppress(ConnectionError):
                    assert link.recv(100) == b""
        assert pool.entries == []
        with localspec.connect("a:f32") as model:
            assert model.chat("Hi").text() == "ABC"


def test_what_has_taken_a_servers_port_is_told_nothing():
    heard = []

    def impostor():
        with listener.accept()[0] as link, link.makefile("rb") as stream:
            link.sendall(stream.read(64))
            heard.append(stream.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=impostor)).start()
        port = instances.PrivatePort(wire.version(), listener.getsockname()[1], "c" * 64, "s" * 64)
        with pytest.raises(localspec.ServerError, match="lacks its key"):
            ServerConnection(port)
        thread.join()
    assert heard == [b""]


@pytest.mark.parametrize("port", [None, instances.PrivatePort("0.0.1", 0, "c", "s")])
def test_a_server_of_another_version_is_named_as_such(port):
    with contextlib.closing(instances.Announcement("http://127.0.0.1:0")) as announced:
        announced.update(ready=True, port=port)
        with pytest.raises(localspec.ServerError, match=r"another version.*localspec stop"):
            localspec.connect("a:f32")


def test_a_message_can_make_only_the_listed_types():
    @dataclasses.dataclass
    class Text:
        text: str

    with pytest.raises(localspec.OptionError):
        wire.pack(0, "value", Text("Hi"))
    for value in '{"Path": ["a"]}', '{"error": ["SystemExit", "", {"dict": []}]}':
        with pytest.raises(KeyError):
            wire.unpack(f'[0, "value", {value}]'.encode())
    lookalike = {"Text": ["Hi", "draft"]}
    assert wire.unpack(wire.pack(0, "value", lookalike)[wire.LENGTH.size :])[2] == lookalike


def test_the_users_prompts_are_apart_from_other_clients(home):
    def over_http(prompt, **fields):
        body = {"model": "a:f32", "prompt": prompt, "max_tokens": 1} | fields
        usage = http.post("/v1/completions", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with own_server() as (pool, http), localspec.connect("a:f32") as model:
        mine, theirs = noise(100, 1), noise(100, 2)
        assert (cached(model.complete(mine)), over_http(theirs)) == (0, 0)
        assert (over_http(mine), over_http(mine, cache_salt="") > 90) == (0, True)
        assert cached(model.complete(theirs)) < 5
        with localspec.connect("a:f32") as later:
            assert cached(later.complete(mine)) > 90
        assert len(pool.entries) == 1


def test_text_that_no_history_holds_stays_off_the_disk_and_ends_with_its_connection(files):
    def read_ahead(model):
        return [cached(internal.prefill(model, text, label)) > 290 for label, text in texts.items()]

    texts = {label: noise(300, n) for n, label in enumerate([None, internal.UNSENT, "chat 1"])}
    with own_server(disk_cache=100, context=2048) as (pool, _):
        first, second = (localspec.connect(files["target"]) for _ in range(2))
        assert read_ahead(first) == [False, False, False]
        internal.discard_prompts(second, internal.UNSENT)
        internal.discard_prompts(second, None)
        second.tokenize("The server has done both by now.")
        assert read_ahead(first) == [True, True, True]
        first.close()
        wait_until(lambda: first.connection.lost)
        assert read_ahead(second) == [False, False, True]
        pool.entries[0].model.close()
        assert len(disk.sizes()) == 1


def test_other_options_get_another_copy_and_a_note(tmp_path):
    notes = []
    with (
        own_server(context=256) as (pool, _),
        localspec.connect("a:f32", progress=notes.append, context=256, draft=None) as same,
    ):
        assert {step.stage for step in notes} >= {"load"}
        assert "note" not in {step.stage for step in notes}
        with localspec.connect("a:f32", progress=notes.append, context=300) as other:
            assert (same.context, other.context, len(pool.entries)) == (256, 300, 2)
    [note] = [step.message for step in notes if step.stage == "note"]
    assert note.startswith("The server has context=256 instead of 300, so it uses another copy")


def test_a_server_of_one_model_refuses_others_and_other_options():
    keywords = EXACT | {"draft": None}
    with own_server(ModelPool.of(localspec.load("a:f32", **keywords), keywords=keywords)):
        for model in localspec.connect(), localspec.connect("a:f32", **keywords, context=None):
            with model:
                assert model.chat("Hi").text() == "ABC"
        with pytest.raises(localspec.ServerError, match="serves only a:f32"):
            localspec.connect("b:f32")
        with pytest.raises(localspec.ServerError, match="has threads=1 instead of 2"):
            localspec.connect("a:f32", threads=2)


def test_paths_mean_the_same_in_the_servers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"draft": "ABC.gguf", "lora": Path("x.gguf"), "projector": "p.gguf"}
    assert wire.portable(given) == {
        "draft": [str(tmp_path / "ABC.gguf")],
        "lora": [str(tmp_path / "x.gguf")],
        "projector": str(tmp_path / "p.gguf"),
    }
    assert wire.portable({"draft": ("a:f32", "built-in")}) == {"draft": ["a:f32", "built-in"]}


def test_a_file_that_the_user_opened_answers_no_other_client(tmp_path):
    path = tiny.scripted_model(tmp_path / "private.gguf", list("123"))
    with own_server() as (_, http), localspec.connect(path) as model:
        assert model.chat("Hi").text() == "123"
        for name in "", "private", str(path):
            body = {"model": name, "prompt": "Hi"}
            assert http.post("/v1/completions", json=body).status_code == 404


def test_a_model_that_made_way_for_another_comes_back_for_its_next_reply(monkeypatch):
    monkeypatch.setattr(pools, "fits_beside", lambda *_: False)
    with (
        own_server() as (pool, _),
        localspec.connect("a:f32") as first,
        localspec.connect("b:f32") as second,
    ):
        assert first.context == 512
        assert [entry.model.name for entry in pool.entries] == ["b:f32"]
        assert [model.chat("Hi").text() for model in (first, second)] == ["ABC", "XYZ"]


@pytest.mark.parametrize("read", [0, 1])
def test_a_reply_that_is_left_unread_holds_up_no_other_model_and_stays_whole(monkeypatch, read):
    monkeypatch.setattr(pools, "fits_beside", lambda *_: False)
    with own_server() as (pool, _), localspec.connect("a:f32") as first:
        reply = first.chat("Hi")
        assert list(itertools.islice(reply, read)) == ["A"] * read
        with localspec.connect("b:f32") as second:
            assert second.chat("Hi").text() == "XYZ"
        assert [entry.model.name for entry in pool.entries] == ["b:f32"]
        assert (reply.text(), reply.finish_reason, reply.stats.tokens) == ("ABC", "stop", 3)
        unread = first.chat("Hi")
        assert pool.unload_soon(["a:f32"], as_drafts=False).result(60) == ["a:f32"]
        assert unread.text() == "ABC"


def test_a_model_expires_only_once_its_last_connection_has_ended():
    with own_server(keep_alive=0) as (pool, http):
        with localspec.connect("a:f32") as model:
            [entry] = pool.entries
            localspec.connect("a:f32").close()
            http.post("/v1/completions", json={"model": "a:f32", "prompt": "Hi"}).raise_for_status()
            assert (model.chat("Hi").text(), pool.entries) == ("ABC", [entry])
            assert http.get("/api/ps").json()["models"][0]["keep_alive"] is None
        wait_until(lambda: not pool.entries)


def test_a_connected_model_can_be_unloaded_and_comes_back():
    with own_server() as (pool, http), localspec.connect("a:f32") as model:
        assert pool.unload_soon(["a:f32"], as_drafts=False).result() == ["a:f32"]
        assert model.chat("Hi").text() == "ABC"
        http.post("/api/generate", json={"model": "a:f32", "keep_alive": 0}).raise_for_status()
        wait_until(lambda: not pool.entries)
        assert model.chat("Hi").text() == "ABC"


def test_a_server_that_is_ending_is_waited_for_and_then_counts_as_none():
    with (
        contextlib.closing(PrivateListener()) as private,
        contextlib.closing(instances.Announcement("http://127.0.0.1:0")) as announced,
    ):
        announced.update(ready=True, port=private.port)
        private.close()
        with pytest.raises(localspec.ServerError, match="No server is running"):
            localspec.connect("a:f32", progress=lambda _: announced.close())


def test_when_the_server_stops_what_was_read_stays():
    with own_server():
        model = localspec.connect("a:f32")
        reply = model.chat("Hi")
        pieces = iter(reply)
        assert next(pieces) == "A"
    wait_until(lambda: internal.has_lost_server(model))
    with pytest.raises(localspec.ServerError, match="has stopped"):
        list(pieces)
    with pytest.raises(localspec.ServerError, match="has stopped"):
        model.chat("Hi")
    assert (reply.partial_text, model.name, model.context) == ("A", "a:f32", 512)
