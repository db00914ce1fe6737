"""`localspec run`, while the user's server runs."""

import json
import subprocess
import sys

import localspec
from localspec.server.pool import ModelPool
from tests.support import tiny
from tests.support.own_server import own_server, server_process
from tests.support.running import records, run, write_lines
from tests.support.texts import noise

_RUN_AND_LIST_IMPORTS = """import atexit, sys
atexit.register(lambda: print(sorted({"llama_cpp", "numpy"} & sys.modules.keys())))
from localspec_tui.chat.prompt_cache import ChatPromptCache
ChatPromptCache(set).clean(None)
from localspec_tui.cli.main import main
main()
"""


def test_it_waits_for_the_servers_model_and_loads_no_llama_cpp(tmp_path):
    path = tiny.scripted_model(tmp_path / "m.gguf", list("ABC"))
    with server_process(path):
        command = [sys.executable, "-c", _RUN_AND_LIST_IMPORTS, "run", path, "Hi"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.stdout.split() == [b"ABC", b"[]"], done.stderr


def test_a_second_question_finds_the_file_in_the_servers_memory(files, tmp_path, home):
    def cached(question):
        done = run(files["target"], question, "--file", notes, "--max-tokens", 1, "--json")
        return json.loads(done.stdout)["stats"]["cached_tokens"]

    (notes := tmp_path / "notes.txt").write_text(noise(300), "utf-8")
    with own_server():
        assert (cached("Who?"), cached("Why?") > 300) == (0, True)
    assert list(home.glob("cache/prompts*/*")) == []


def test_a_batch_uses_the_server(tmp_path):
    path = tiny.scripted_model(tmp_path / "m.gguf", list("ABC"))
    lines = write_lines(tmp_path / "lines.jsonl", [{"prompt": f"Line {n}"} for n in range(6)])
    with own_server() as (pool, _):
        assert [each["text"] for each in records(run(path, "--batch", lines).stdout)] == ["ABC"] * 6
        assert len(pool.entries) == 1


def test_it_says_what_it_does_about_other_options(tmp_path, monkeypatch):
    path, keywords = tiny.scripted_model(tmp_path / "m.gguf", list("ABC")), {"threads": 1}
    with own_server(ModelPool.of(localspec.load(path, **keywords), keywords=keywords)):
        first, second = run(path, "Hi"), run(path, "Hi")
        assert "The server's model is used, which has threads=1 instead of auto." in first.stderr
        assert (second.stdout, second.stderr) == ("ABC\n", "")
        own = run(path, "Hi", "--threads", 1, "--context", 300)
        assert "The server has context=auto instead of 300" in own.stderr
        assert (own.stdout, "This command loads its own copy" in own.stderr) == ("ABC\n", True)
        monkeypatch.setenv("LOCALSPEC_NO_SERVER", "1")
        assert "server" not in run(path, "Hi", "--threads", 1, "--context", 300).stderr
