"""A command buffer fails as on Metal: the wait logs it, and that context refuses all later work."""

import subprocess
import sys

import numpy as np
import pytest

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.errors import DecodeError
from tests.support import vision
from tests.support.texts import finished, noise

BRIEF = {"max_tokens": 12, "temperature": 0}


class Metal:
    """Fails the wait that comes after `waits_left` more."""

    def __init__(self, monkeypatch):
        self.waits_left, self.broken = None, set()
        wait, decode, free = (
            llama_cpp.llama_synchronize,
            llama_cpp.llama_decode,
            llama_cpp.llama_free,
        )

        def waiting(context):
            wait(context)
            if self.waits_left == 0:
                self.broken.add(context)
                native.log(
                    4,
                    b"ggml_metal_synchronize: error: command buffer 0 failed with status 5\n",
                    None,
                )
                native.log(4, b"error: Insufficient Memory\n", None)
            self.waits_left = self.waits_left - 1 if self.waits_left else None

        def freeing(context):
            self.broken.discard(context)
            free(context)

        monkeypatch.setattr(llama_cpp, "llama_synchronize", waiting)
        monkeypatch.setattr(llama_cpp, "llama_free", freeing)
        monkeypatch.setattr(
            llama_cpp, "llama_decode", lambda c, batch: -3 if c in self.broken else decode(c, batch)
        )


@pytest.fixture
def metal(monkeypatch):
    return Metal(monkeypatch)


@pytest.mark.parametrize("waits", range(4))
@pytest.mark.parametrize("draft", [None, "good"])
def test_the_failed_pass_gives_no_token_and_the_next_reply_works(metal, load, files, draft, waits):
    options = BRIEF | {"speculation": 2 if draft else "off"}
    expected = finished(load(files["target"]).complete(noise(30), **BRIEF)).tokens
    model = load(files["target"], draft and files[draft])
    metal.waits_left = waits
    reply = model.complete(noise(30), **options)
    with pytest.raises(DecodeError, match=r"Insufficient Memory.*close other programs"):
        reply.text()
    assert len(reply.tokens) <= waits
    assert finished(model.complete(noise(30), **options)).tokens == expected
    assert not metal.broken


def test_an_image_whose_pass_failed_is_prefilled_again(metal, load, tmp_path):
    model = load(path := vision.write_model(tmp_path, "qwen2vl", context=1024, layers=2))

    def answer(model):
        return finished(model.chat("What?", images=[vision.picture(1)], **BRIEF)).tokens

    metal.waits_left = 1
    with pytest.raises(DecodeError, match="The GPU failed"):
        answer(model)
    assert answer(model) == answer(load(path))


def test_an_embedding_whose_pass_failed_can_be_had_again(metal, load, files):
    model = load(files["target"])
    expected = model.embed("Some text")
    metal.waits_left = 0
    with pytest.raises(DecodeError, match="The GPU failed"):
        model.embed("Other text")
    np.testing.assert_array_equal(model.embed("Some text"), expected)


@pytest.mark.parametrize(
    ("line", "status"), [(b"command buffer 0 failed with status 5", 1), (b"a buffer was made", 7)]
)
def test_a_worker_ends_its_connection_before_it_sends_the_results(line, status):
    program = f"""
import ctypes, os, sys
from localspec.backend.ffi import native
from localspec.backend.rpc import client, server_child

def serve(*_):
    native.ggml("ggml_log_internal", None, ctypes.c_int, ctypes.c_char_p)(4, {line!r})
    os._exit(7)

client.rpc_function = lambda *_: serve
server_child.RpcServer(sys.stdout).run(1)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (status, b"")
