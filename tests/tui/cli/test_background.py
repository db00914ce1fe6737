"""`serve --detach`, `serve --at-login` and `stop`, with real servers and mock service managers."""

import contextlib
import json
import os
import plistlib
import runpy
import shlex
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import httpx2
import psutil
import pytest
import typer

import localspec
from localspec.api.remote import instances
from localspec.server import control
from localspec.server.background import launchd, log, login, windows
from localspec.server.background.launchd import LaunchAgent
from localspec.server.background.systemd import SystemdUnit
from localspec_registry import folders
from localspec_registry.library import index
from localspec_tui.cli import serve_background
from localspec_tui.cli.commands import make_app
from tests.support import mock_manager, tiny
from tests.support.processes import localspec_command, wait_until
from tests.support.serving import HI
from tests.support.systems import WINDOWS, WINE, is_private, only_windows, windows_lacks

AWKWARD = "Zoë's 100%h $HOME & 名" + ("" if WINDOWS else ' "a\\b"')
KEY = "sesame-1234"
# Wine takes long to start the several processes of a server.
starts_a_server = pytest.mark.slow if WINE else lambda test: test


@pytest.fixture(autouse=True)
def state(home, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / AWKWARD))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("LOCALSPEC_API_KEY", raising=False)
    yield
    for server in instances.running():
        if server.process.pid != os.getpid():
            server.process.kill()


def command(*words):
    """Runs it in this process."""
    make_app(words)(list(map(str, words)), standalone_mode=False)


def say(url, model, **options):
    body = {"model": model, "messages": HI}
    reply = httpx2.post(
        f"{url}/v1/chat/completions", json=body, timeout=200, trust_env=False, **options
    )
    return reply.json()["choices"][0]["message"]["content"] if reply.is_success else reply


def status(url, key):
    return httpx2.get(f"{url}/api/ps", headers={"x-api-key": key}, trust_env=False).status_code


@starts_a_server
def test_a_detached_server_from_its_start_to_its_end(capsys):
    (folder := folders.models() / "fox").mkdir(parents=True)
    index.add("fox:f32", tiny.scripted_model(folder / "fox.gguf", list("ABC")), "built")
    done = localspec_command("serve", "--detach", "--port", 0, "--api-key", KEY, "--threads", 1)
    [server] = instances.running()
    assert (done.returncode, f"at {server.url}/v1" in done.stderr) == (0, True)
    assert KEY not in " ".join(server.process.cmdline())
    assert WINDOWS or os.getsid(server.process.pid) == server.process.pid
    assert (status(server.url, "wrong"), status(server.url, KEY)) == (401, 200)
    assert say(server.url, "fox:f32", headers={"x-api-key": KEY}) == "ABC"
    with pytest.raises(localspec.OptionError, match="running already"):
        command("serve", "--detach", "--port", server.url.rpartition(":")[2])
    command("rm", "fox:f32", "--yes")
    assert "Unloaded fox:f32" in capsys.readouterr().err
    assert not folder.exists()
    with pytest.raises(localspec.LocalspecError, match="not loaded"):
        command("stop", "fox:f32")
    command("stop")
    assert not instances.is_alive(server.process)
    assert list(instances.folder().iterdir()) == [], "it must have ended in good order"
    assert "POST /v1/chat/completions 200" in log.path_for(0).read_text("utf-8")
    assert is_private(log.path_for(0))


@starts_a_server
def test_a_detached_server_says_why_it_did_not_start():
    with pytest.raises(localspec.LocalspecError, match=r"did not start\. .*absent"):
        command("serve", "absent", "--detach", "--port", 0)
    assert instances.running() == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [["stop", "fox:f32"], ["rm", "fox:f32", "--yes"]])
def test_a_server_of_one_model_ends_with_it(tmp_path, ending):
    index.add("fox:f32", tiny.scripted_model(tmp_path / "fox.gguf", list("ABC")), "imported")
    command("serve", "fox:f32", "--detach", "--port", 0, "--threads", 1)
    [server] = instances.running()
    assert say(server.url, "any") == "ABC"
    command(*ending)
    assert not instances.is_alive(server.process)


def test_the_server_gets_the_same_flags_from_any_folder(tmp_path, monkeypatch):
    launches = []
    monkeypatch.setattr(serve_background, "detach", lambda launch: launches.append(launch) or [])
    monkeypatch.chdir(tmp_path)
    for name in "-m.gguf", "a b.gguf":
        (tmp_path / name).touch()
    flags = ["--no-truncate", "--keep-alive=-1", "--context", 64, "--lora", "a b.gguf", "--rpc", ""]
    flags += ["--draft", "x", "--draft", "y", "--queue", 0, f"--api-key={KEY}"]
    command("serve", "-d", *flags, "--", "-m.gguf")
    [launch] = launches
    serve = typer.main.get_command(make_app(["serve"])).commands["serve"]
    got = serve.make_context("serve", launch.command[launch.command.index("serve") + 1 :]).params
    given = serve.make_context("serve", [*map(str, flags)]).params
    assert {name: got[name] for name in got if got[name] != given[name]} == {
        "model": str(tmp_path / "-m.gguf"),
        "lora": [str(tmp_path / "a b.gguf")],
        "api_key": None,
        "log_file": Path(launch.log),
    }
    assert launch.variables["LOCALSPEC_API_KEY"] == KEY


def test_stop_leaves_a_process_that_has_a_dead_server_s_id(monkeypatch, capsys):
    waiting = [sys.executable, "-c", "input()"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
        started, file = psutil.Process(other.pid).create_time(), f"{other.pid}.json"
        instances.folder().mkdir(parents=True)
        (instances.folder() / file).write_text(json.dumps({"url": "u", "started": started - 99}))
        command("stop")
        assert "No server is running" in capsys.readouterr().err
        # Even one that is taken for a server is only asked.
        (instances.folder() / file).write_text(json.dumps({"url": "u", "started": started}))
        monkeypatch.setattr(control, "WAIT_SECONDS", 0)
        with pytest.raises(localspec.LocalspecError, match=f"process {other.pid}"):
            command("stop")
        assert other.poll() is None


def test_a_server_outlasts_old_files_and_an_emptied_cache(monkeypatch):
    signals = []
    monkeypatch.setattr(control.signal, "raise_signal", signals.append)
    instances.folder().mkdir(parents=True)
    (instances.folder() / f"{os.getpid()}.stop").touch()
    with contextlib.closing(control.ControlListener("url")):
        assert is_private(instances.folder())
        (instances.folder() / f"{os.getpid()}.json").unlink()
        [server] = wait_until(instances.running)
        assert (server.ready, signals) == (False, [])
        assert is_private(instances.folder() / f"{os.getpid()}.json")
        (instances.folder() / f"{os.getpid()}.stop").touch()
        wait_until(lambda: signals)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a process's start move")
def test_a_server_is_found_after_the_clock_is_set(monkeypatch):
    announcement, started = instances.Announcement("url"), psutil.Process().create_time()
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: started + 3600)
    announcement.renew()
    assert [server.url for server in instances.running()] == ["url"]


def test_the_log_stays_small_while_it_is_open(monkeypatch):
    monkeypatch.setattr(log, "MAX_BYTES", 10)
    monkeypatch.setattr(log, "_CHECK_SECONDS", 0.01)
    path = log.path_for(1)
    log.opened(path).close()
    # It does not append, as a child's does not on Windows.
    with open(path, "r+b", buffering=0) as file, log.kept_small(path, file.fileno()):
        for text in b"the first line\n", b"the second line\n":
            file.write(text)
            wait_until(lambda: file.tell() == 0)
        file.write(b"third\n")
    older = path.with_suffix(".log.1")
    assert (older.read_bytes(), path.read_bytes()) == (b"the second line\n", b"third\n")
    assert is_private(older)


@pytest.fixture(params=["systemd", "launchd"])
def calls(request, tmp_path, monkeypatch):
    """Gives the mock manager's calls so far. No real one is on the PATH."""
    Path.home().mkdir()
    (programs := tmp_path / "bin").mkdir()
    for name in "systemctl", "launchctl":
        line = shlex.join([sys.executable, "-S", mock_manager.__file__, name])
        (programs / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    manager = SystemdUnit("ours") if request.param == "systemd" else LaunchAgent("ours", 501)
    monkeypatch.setattr(login, "manager", lambda: manager)
    return lambda: (Path.home() / "calls").read_text("utf-8").splitlines()


def serves_at_login():
    command("serve", "--at-login", "--port", 0, "--api-key", KEY)
    [server] = instances.running()
    assert (status(server.url, "wrong"), status(server.url, KEY)) == (401, 200)
    assert KEY not in " ".join(server.process.cmdline())
    [record] = [f for f in folders.data().glob("login/*") if KEY in f.read_text("utf-8")]
    assert is_private(record)
    return server


@windows_lacks("systemd or launchd")
def test_a_service_is_installed_stopped_and_removed(calls, monkeypatch):
    monkeypatch.setenv("GGML_ANYTHING", AWKWARD)
    monkeypatch.setenv("OTHER_SECRET", "hush")
    server, file = serves_at_login(), Path(login.manager().place)
    variables = server.process.environ()
    assert (variables["GGML_ANYTHING"], "OTHER_SECRET" in variables) == (AWKWARD, False)
    assert KEY not in file.read_text("utf-8")
    command("stop")
    assert calls()[-1] in ("systemctl --user stop ours.service", "launchctl bootout gui/501/ours")
    assert (instances.running(), file.exists()) == ([], True)
    command("serve", "--no-at-login")
    assert (file.exists(), list(folders.data().glob("login/*"))) == (False, [])


@pytest.mark.slow
@windows_lacks("systemd or launchd")
def test_a_new_service_replaces_the_old_unless_it_fails(calls):
    with pytest.raises(localspec.LocalspecError, match=r"(?s)absent.*No server starts"):
        command("serve", "absent", "--at-login", "--port", 0)
    assert not Path(login.manager().place).exists()
    first, second = serves_at_login(), serves_at_login()
    assert first.process != second.process
    with pytest.raises(localspec.LocalspecError, match=r"(?s)absent.*still starts at login"):
        command("serve", "absent", "--at-login", "--port", 0)
    [server] = instances.running()
    assert (status(server.url, "wrong"), status(server.url, KEY)) == (401, 200)


@windows_lacks("systemd or launchd")
def test_without_a_manager_nothing_is_left(calls, monkeypatch):
    monkeypatch.setattr(launchd, "RETRY_SECONDS", 0)
    (Path.home() / "unavailable").touch()
    with pytest.raises(localspec.LocalspecError, match=r"Failed to connect to bus.*--detach"):
        command("serve", "--at-login", "--port", 0, "--api-key", KEY)
    assert not Path(login.manager().place).exists()
    assert list(folders.data().glob("login/*")) == []


@windows_lacks("systemd or launchd")
def test_only_a_crash_restarts_it_and_any_path_is_run(calls, tmp_path):
    program, result = tmp_path / f"{AWKWARD}.sh", tmp_path / "result"
    program.write_text('#!/bin/sh\nprintf %s "$1" > "$2"\n')
    program.chmod(0o755)
    login.manager().install([str(program), AWKWARD, str(result)])
    wait_until(lambda: result.exists() and result.read_text("utf-8") == AWKWARD)
    if (file := Path(login.manager().place)).suffix == ".plist":
        job = plistlib.loads(file.read_bytes())
        assert (job["KeepAlive"], job["ProcessType"]) == ({"Crashed": True}, "Interactive")
    else:
        assert "\nRestart=on-abnormal\n" in file.read_text("ascii")


@windows_lacks("need of a mock registry")
def test_the_run_key_s_value_in_a_mock_registry(monkeypatch):
    registry = mock.MagicMock(ExpandEnvironmentStrings=lambda text: text.replace("%OS%", "NT"))
    monkeypatch.setattr("localspec.server.background.launch.spawn_detached", spawn := mock.Mock())
    with mock.patch.dict(sys.modules, winreg=registry), mock.patch.object(sys, "platform", "win32"):
        value = runpy.run_path(windows.__file__)["RunKeyValue"]("ours")
    for record in "%OS%", "x" * 260:
        with pytest.raises(localspec.LocalspecError, match="plainer path"):
            value.install(["python.exe", record])
    value.install(["Zoë B/python.exe", "-m", "a b"])
    [written] = registry.SetValueEx.call_args_list
    assert written.args[1:] == ("ours", 0, registry.REG_SZ, '"Zoë B/pythonw.exe" -m "a b"')
    spawn.assert_called_once_with(["Zoë B/pythonw.exe", "-m", "a b"])
    registry.DeleteValue.side_effect = None, FileNotFoundError
    value.remove()
    value.remove()
    assert [call.args[1] for call in registry.DeleteValue.call_args_list] == ["ours", "ours"]


@starts_a_server
@only_windows
def test_the_run_key_starts_it_without_a_console(monkeypatch, request):
    import winreg

    monkeypatch.setattr(windows, "RUN_KEY", key := rf"Software\localspec-test-{uuid.uuid4().hex}")
    monkeypatch.setattr(windows, "_LONGEST_COMMAND", 1000)  # The tests' folders have long names.
    request.addfinalizer(lambda: winreg.DeleteKey(winreg.HKEY_CURRENT_USER, key))
    serves_at_login()
    command("stop")
    with winreg.OpenKey(winreg.HKEY_CURRENT_USER, key) as values:
        _, line, _ = winreg.EnumValue(values, 0)
        assert ("pythonw.exe" in line, KEY in line) == (True, False)
        subprocess.run(line, check=True)  # As at the next login.
        [server] = wait_until(lambda: [each for each in instances.running() if each.ready], 200)
        command("serve", "--no-at-login")
        assert (instances.is_alive(server.process), winreg.QueryInfoKey(values)[1]) == (False, 0)
    with pytest.raises(localspec.LocalspecError, match="plainer path"):
        login.manager().install([sys.executable, "%PATH%"])
