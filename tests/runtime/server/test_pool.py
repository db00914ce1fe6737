"""One server for all installed models."""

import functools
import json
import logging
import math
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import ollama
import openai
import pytest

import localspec
from localspec.api.model_details import details_of
from localspec.loading import hardware
from localspec.loading.placement import search
from localspec.server import pool as pools
from localspec.server.estimates import fits_beside
from localspec.server.names import ModelNames
from localspec.server.pool import ModelPool, seconds_of
from localspec.settings.values import Defaults, Preset
from localspec_registry.library import index
from localspec_tui.cli import serve as serve_command
from tests.support import tiny
from tests.support.clients import openai_client
from tests.support.planning import EXACT
from tests.support.processes import localspec_command, press_ctrl_c, started, wait_until
from tests.support.serving import HI, Gate, caller, in_hand
from tests.support.systems import changes_a_loaded_file, windows_lacks

TEXTS = {"a:f32": "ABC", "b:f32": "XYZ", "acme/c:f32": "123"}


@pytest.fixture(autouse=True)
def installed(tmp_path):
    for name, text in TEXTS.items():
        index.add(name, tiny.scripted_model(tmp_path / f"{text}.gguf", list(text)), "imported")


@pytest.fixture
def start(serve, request):
    def start(keep_alive=math.inf, presets=None, **loading):
        pool = ModelPool(
            ModelNames(lambda: Defaults(presets=presets or {})),
            {"draft": None, "threads": 1, **loading},
            keep_alive,
        )
        request.addfinalizer(pool.close)
        return serve(pool)

    return start


@pytest.fixture
def room_for(monkeypatch):
    return lambda count: monkeypatch.setattr(pools, "fits_beside", lambda _, __, o: len(o) < count)


def say(http, model, **fields):
    response = http.post("/v1/chat/completions", json={"model": model, "messages": HI, **fields})
    return response.json()["choices"][0]["message"]["content"] if response.is_success else response


def loaded(http):
    return [model["name"] for model in http.get("/api/ps").json()["models"]]


def test_each_model_is_listed_and_loaded_once_when_asked_for(start, caplog):
    caplog.set_level(logging.INFO, "localspec.server")
    http = start()
    listed = http.get("/v1/models").json()["data"]
    assert [http.get(f"/v1/models/{card['id']}").json() for card in listed] == listed
    assert {card["id"] for card in listed} == TEXTS.keys()
    assert http.post("/api/show", json={"model": "a:f32"}).is_success
    assert (loaded(http), say(http, "").status_code) == ([], 404)
    with ThreadPoolExecutor(6) as clients:
        texts = list(clients.map(lambda name: say(http, name), ["A:F32", "b:f32:latest"] * 3))
    assert (texts, sorted(loaded(http))) == (["ABC", "XYZ"] * 3, ["a:f32", "b:f32"])
    assert caplog.text.count("Loaded ") == 2
    assert say(http, "a:f32") == say(http, "") == "ABC"


def test_a_name_is_never_a_path(start, tmp_path):
    http = start()
    for name in "absent", str(tmp_path / "ABC.gguf"), "\0", "~nobody/x", "x" * 10**5, "http://[":
        assert say(http, name).json()["error"]["code"] == "model_not_found"
    assert loaded(http) == []


def test_the_model_that_has_been_idle_longest_makes_room(start, room_for):
    room_for(2)
    http = start()
    for name in "a:f32", "b:f32", "a:f32", "acme/c:f32":
        assert say(http, name) == TEXTS[name]
    assert loaded(http) == ["a:f32", "acme/c:f32"]


def test_a_model_in_use_stays_until_its_reply_has_ended(start, room_for):
    room_for(1)
    gate = Gate()
    http = start(keep_alive=0, drafters=[gate])
    with ThreadPoolExecutor(2) as clients:
        first = clients.submit(say, http, "a:f32")
        wait_until(lambda: gate.steps)
        assert http.post("/api/chat", json={"model": "a:f32", "keep_alive": 0}).is_success
        second = clients.submit(say, http, "b:f32")
        wait_until(lambda: in_hand(http) == 2)
        assert [loaded(http) for _ in range(5)] == [["a:f32"]] * 5
        gate.permits.release(100)
        assert (first.result(), second.result()) == ("ABC", "XYZ")
    wait_until(lambda: not loaded(http))


def test_a_request_sets_how_long_its_model_stays(start):
    http = start(keep_alive=0)
    client = ollama.Client(str(http.base_url), trust_env=False, verify=False)
    assert client.generate("a:f32", keep_alive="1h").done_reason == "load"
    assert client.chat("a:f32", HI, options={"num_ctx": 64}).message.content == "ABC"
    assert say(http, "b:f32") == "XYZ"
    wait_until(lambda: loaded(http) == ["a:f32"])
    assert (client.generate("a:f32", keep_alive=0).done_reason, loaded(http)) == ("unload", [])


@changes_a_loaded_file
def test_a_model_whose_file_has_changed_is_loaded_anew(start, tmp_path):
    http = start()
    assert say(http, "a:f32") == "ABC"
    (tmp_path / "ABC.gguf").write_bytes((tmp_path / "XYZ.gguf").read_bytes())
    assert say(http, "a:f32") == "XYZ"


@pytest.mark.parametrize("name", ["a:f32", ""])
@changes_a_loaded_file
def test_other_weights_of_the_same_shape_and_age_are_noticed(start, tmp_path, name):
    http, old = start(), tmp_path / "ABC.gguf"
    assert say(http, "a:f32") == "ABC"
    (tmp_path / "new").mkdir()
    new = tiny.scripted_model(tmp_path / "new/ABC.gguf", list("CBA"))
    os.utime(new, ns=(0, old.stat().st_mtime_ns))
    new.replace(old)
    for other in "b:f32", "acme/c:f32":
        (tmp_path / f"{TEXTS[other]}.gguf").unlink()
    assert say(http, name) == "CBA"
    wait_until(lambda: loaded(http) == ["a:f32"])


def test_ollama_s_models_that_share_their_weights_are_told_apart(start, tmp_path):
    root = tmp_path / "user/.ollama/models"
    (root / "blobs").mkdir(parents=True)
    (root / "manifests/host/library/m").mkdir(parents=True)
    tiny.scripted_model(root / "blobs/sha256-0", list("DEF"))

    def create(tag, length):
        (root / f"blobs/sha256-{length}").write_text(json.dumps({"num_predict": length}))
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            for kind, digest in (("model", 0), ("params", length))
        ]
        (root / "manifests/host/library/m" / tag).write_text(json.dumps({"layers": layers}))

    create("one", 1)
    create("two", 2)
    http = start()
    assert [say(http, f"ollama/m:{tag}") for tag in ("one", "two", "one")] == ["D", "DE", "D"]
    create("one", 3)
    assert say(http, "ollama/m:one") == "DEF"


def test_a_model_that_cannot_load_is_not_tried_again(start, monkeypatch):
    tries = []

    def fail(*given, **options):
        tries.append(given)
        raise localspec.LoadError("It does not fit.")

    monkeypatch.setattr(pools, "load", fail)
    http = start()
    client = openai_client(http, max_retries=2)
    with pytest.raises(openai.InternalServerError, match="does not fit"):
        client.chat.completions.create(model="a:f32", messages=HI)
    assert len(tries) == 1


@pytest.mark.parametrize(
    ("model", "flags", "contexts"),
    [
        (None, {}, {"a:f32": 100, "small": 64}),
        (None, {"context": 200}, {"a:f32": 200, "small": 200}),
        ("a:f32", {}, {"a:f32": 100}),
        ("small", {}, {"small": 64}),
        ("small", {"context": 200}, {"small": 200}),
    ],
)
def test_flags_win_over_presets_and_those_over_the_settings(
    serve, home, request, model, flags, contexts
):
    settings = '[load]\ncontext = 100\nparallel = 2\ndraft = "none"\n'
    (home / "settings.toml").write_text(f'{settings}[presets.small]\nmodel = "a:f32"\ncontext = 64')
    pool = serve_command._pool(model, flags, math.inf)
    request.addfinalizer(pool.close)
    http = serve(pool)
    for name, context in contexts.items():
        props = http.get("/props", params={"model": name}).json()
        assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (context, 2)


@windows_lacks("way to send these signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_closes_the_server(home, name):
    number = getattr(signal, name)
    heeding = functools.partial(signal.signal, number, signal.SIG_DFL)
    with started("serve", "--port", 0, preexec_fn=heeding) as server:
        url = server.stderr.readline().split()[-1].decode().removesuffix("/v1")
        assert httpx2.get(f"{url}/health", timeout=120, trust_env=False).is_success
        [note] = home.glob("cache/servers.v1/*")
        server.send_signal(number)
        assert (server.stderr.read(), server.wait(), note.exists()) == (b"", 0, False)


def test_settings_that_are_saved_meanwhile_apply(serve, home, request, caplog):
    caplog.set_level(logging.INFO, "localspec.server")
    pool = serve_command._pool(None, {"draft": None, "threads": 1}, math.inf)
    request.addfinalizer(pool.close)
    http, file = serve(pool), home / "settings.toml"
    assert say(http, "brief").status_code == 404
    for length in 1, 2:
        file.write_text(f"model = 'b:f32'\n[presets.brief]\nmax_tokens = {length}")
        assert (say(http, "brief"), say(http, "")) == ("XYZ"[:length], "XYZ")
    file.write_text("[presets.brief]\nmax_tokns = 1")
    assert (say(http, "brief"), say(http, "brief")) == ("XY", "XY")
    assert caplog.text.count("Did you mean max_tokens") == 1
    file.write_text("[load]\ncontext = 64\n[presets.brief]\nmodel = 'absent'")
    assert "names no installed model" in say(http, "brief").text
    assert http.get("/props?model=a:f32").json()["default_generation_settings"]["n_ctx"] == 64


@pytest.mark.parametrize(("table", "name"), [("load", "a:f32"), ("presets.brief", "brief")])
def test_new_load_options_leave_no_second_copy(serve, home, request, table, name):
    pool = serve_command._pool(None, {"draft": None, "threads": 1}, math.inf)
    request.addfinalizer(pool.close)
    http = serve(pool)
    for size in 64, 128:
        (home / "settings.toml").write_text(f"model = 'a:f32'\n[{table}]\ncontext = {size}")
        assert say(http, name) == "ABC"
    wait_until(lambda: [entry.model.context for entry in pool.entries] == [128])


def test_a_model_is_unloaded_by_name_once_its_reply_has_ended(serve, request, monkeypatch):
    gate = Gate()
    monkeypatch.setattr(pools, "load", functools.partial(localspec.load, drafters=[gate]))
    pool = ModelPool(ModelNames(), {"draft": None, "threads": 1}, math.inf)
    request.addfinalizer(pool.close)
    http = serve(pool)
    assert pool.unload_soon(["a:f32"], False).result() == []
    assert http.post("/api/generate", json={"model": "b:f32"}).is_success
    with ThreadPoolExecutor(1) as clients:
        reply = clients.submit(say, http, "a:f32")
        wait_until(lambda: gate.steps)
        unloading = pool.unload_soon(["a:f32"], False)
        assert (loaded(http), unloading.done()) == (["b:f32", "a:f32"], False)
        gate.permits.release(100)
        assert (reply.result(), unloading.result(), loaded(http)) == ("ABC", ["a:f32"], ["b:f32"])


def test_a_draft_takes_its_model_along_only_if_asked(serve, request, files):
    index.add("fox", files["target"], "imported")
    index.add("cub", files["good"], "imported")
    pool = ModelPool(ModelNames(), {"draft": "cub", "threads": 1}, math.inf)
    request.addfinalizer(pool.close)
    assert serve(pool).post("/api/generate", json={"model": "fox"}).is_success
    assert [pool.unload_soon(["cub"], also).result() for also in (False, True)] == [[], ["fox"]]


@changes_a_loaded_file
def test_a_deleted_model_is_unloaded_without_a_request(start, tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "CHECK_SECONDS", 0.01)
    http = start()
    assert (say(http, "a:f32"), say(http, "b:f32")) == ("ABC", "XYZ")
    (tmp_path / "ABC.gguf").unlink()
    wait_until(lambda: loaded(http) == ["b:f32"])


def test_what_fits_counts_the_models_in_memory(load, files, monkeypatch):
    resident = details_of(load(files["target"]))
    monkeypatch.setattr(hardware, "total_memory", lambda: 2.5 * resident.host / search.HOST_SHARE)
    monkeypatch.setattr(hardware, "available_memory", hardware.total_memory)
    fits = [fits_beside(resident.file, {"draft": None, **EXACT}, [resident] * n) for n in (1, 2)]
    assert fits == [True, False]


def test_a_preset_is_a_model_with_defaults(start, asked):
    brief = Preset("a:f32", "Be brief.", {"max_tokens": 1})
    small = Preset("a:f32", load={"context": 64})
    http = start(presets={"brief": brief, "small": small, "lost": Preset("absent")})
    assert [m["name"] for m in http.get("/api/tags").json()["models"]][3:] == ["brief", "small"]
    own = [{"role": "developer", "content": "Ramble."}, *HI]
    assert (say(http, "brief"), say(http, "brief", messages=own, max_tokens=2)) == ("A", "AB")
    assert [call["prompt"][0]["content"] for call in asked] == ["Be brief.", "Ramble."]
    assert (say(http, "a:f32"), loaded(http)) == ("ABC", ["a:f32"])
    assert http.get("/props?model=small").json()["default_generation_settings"]["n_ctx"] == 64


def test_a_header_tells_what_the_loaded_model_will_do(start, tmp_path):
    fim = dict.fromkeys(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], 3)
    index.add("coder", tiny.scripted_model(tmp_path / "c.gguf", list(fim), special=fim), "imported")
    index.add("agent", caller(tmp_path / "agent.gguf"), "imported")
    http = start()
    for name, own in ("coder", "insert"), ("agent", "thinking"):
        for route in "/api/show", "/api/generate", "/api/show":
            body = http.post(route, json={"model": name}).json()
            assert body.get("done") or body["capabilities"] == ["completion", "tools", own]


def test_the_context_that_it_can_grow_to_is_told_before_and_after_the_load(start, tmp_path):
    index.add("long", tiny.scripted_model(tmp_path / "l.gguf", ["a"], context=32768), "imported")
    http = start()

    def shown():
        details = http.post("/api/show", json={"model": "long"}).json()
        return details["model_info"]["llama.context_length"]

    assert (shown(), loaded(http)) == (32768, [])
    props = http.get("/props?model=long").json()["default_generation_settings"]
    assert (props["n_ctx"], shown()) == (32768, 32768)


def test_the_log_has_a_reply_s_notices(start, caplog):
    caplog.set_level(logging.INFO, "localspec.server")
    turns = [{"role": role, "content": "x" * 200} for role in ("user", "assistant", "user")]
    assert say(start(), "a:f32", messages=turns, truncate=True) == "ABC"
    assert "The oldest turn was dropped" in caplog.text


def test_keep_alive_takes_seconds_or_a_span():
    spans = {"90": 90, "1h30m": 5400, "500ms": 0.5, 0: 0, 1.5: 1.5, "-1": math.inf, "-1m": math.inf}
    assert {span: seconds_of(span) for span in spans} == spans
    for wrong in "", "5 minutes", "m", True, math.nan:
        with pytest.raises(localspec.OptionError, match="keep_alive"):
            seconds_of(wrong)


@pytest.mark.slow
def test_the_commands_serve_and_ps(home):
    (home / "settings.toml").write_text('[presets.brief]\nmodel = "b:f32"\nmax_tokens = 2\n')
    flags = "--keep-alive", "1h", "--no-truncate", "--allow-origin", "app://notes", "--api-key", "k"
    with started("serve", "--port", 0, "--draft", "none", *flags) as server:
        url = server.stderr.readline().split()[-1].decode().removesuffix("/v1")
        with httpx2.Client(
            base_url=url, headers={"x-api-key": "k", "Origin": "app://notes"}
        ) as http:
            http.timeout = 120
            assert say(http, "brief") == "XY"
        assert "wants its key" in localspec_command("ps").stderr
        table = localspec_command("ps", "--api-key", "k").stdout
        assert re.search(rf"b:f32 .* CPU +512 +0 +\d+ min +{url}", table)
        press_ctrl_c(server)
        assert b"POST /v1/chat/completions 200 model=brief prompt=21" in server.stderr.read()
    assert json.loads(localspec_command("ps", "--json").stdout) == []
