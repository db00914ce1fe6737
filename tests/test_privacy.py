"""A script, a batch and a server leave no prompt among localspec's files, unless asked to."""

import json

import httpx2
import numpy as np
import pytest

import localspec
from localspec.settings.values import settings_path
from tests.support import tiny
from tests.support.processes import localspec_command, press_ctrl_c, started
from tests.support.texts import noise

PROMPT = noise(400)


def traces(home):
    """The files that hold the prompt's start, as text or as token ids."""
    ids = [tiny.byte_token(letter) for letter in PROMPT[:8]]
    forms = PROMPT[:8].encode(), json.dumps(ids)[1:-1].encode(), np.array(ids, "i4").tobytes()
    files = (path for path in home.rglob("*") if path.is_file())
    return [path.name for path in files if any(form in path.read_bytes() for form in forms)]


def script(model, folder, **options):
    with localspec.load(model, **options) as loaded:
        assert loaded.chat(PROMPT, max_tokens=3).text()


def run(model, folder):
    assert localspec_command("run", model, PROMPT, "--max-tokens", 3).returncode == 0


def batch(model, folder):
    (lines := folder / "lines.jsonl").write_text(json.dumps({"prompt": PROMPT, "max_tokens": 3}))
    assert localspec_command("run", model, "--batch", lines).returncode == 0


def server(model, folder):
    with started("serve", model, "--port", 0) as process:
        serving = next(line for line in process.stderr if b"http://" in line)
        url = httpx2.URL(serving.split()[-1].decode())
        body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 3}
        httpx2.post(url.join("/v1/chat/completions"), json=body, timeout=60).raise_for_status()
        press_ctrl_c(process)
        process.wait(60)


@pytest.mark.parametrize("handle", [run, batch, server])
def test_a_command_keeps_a_prompt_only_if_the_settings_ask(files, home, tmp_path, handle):
    handle(files["target"], tmp_path)
    assert traces(home) == []
    settings_path().write_text("version = 2\n[load]\ndisk_cache = 100\n")
    handle(files["target"], tmp_path)
    assert len(traces(home)) == 1


def test_a_script_keeps_a_prompt_only_if_it_asks(files, home, tmp_path):
    script(files["target"], tmp_path)
    assert traces(home) == []
    script(files["target"], tmp_path, disk_cache=100)
    assert len(traces(home)) == 1
