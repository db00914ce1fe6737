"""A request leaves nothing behind."""

import contextlib
import gc
import json
import tracemalloc
from http.client import HTTPConnection

import pytest

from localspec.api.reply import Reply
from localspec.backend.kv import states
from localspec.engine.request import Request
from localspec.server.bodies import Body
from localspec.server.request_context import RequestContext
from tests.support.processes import wait_until
from tests.support.serving import HI
from tests.support.texts import noise


def alive():
    return sum(
        issubclass(type(each), RequestContext | Body | Reply | Request) for each in gc.get_objects()
    )


@pytest.mark.parametrize(
    ("fields", "read"),
    [
        ({"max_tokens": 4}, None),
        ({"max_tokens": 4, "stream": True, "grammar": "root ::= [a-z]+"}, None),
        ({"stream": True}, 10),
        ({"top_k": "many"}, None),
        ({"stream": "yes"}, None),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, None),
    ],
    ids=["whole", "streamed", "left", "bad option", "bad body", "overflow"],
)
def test_a_request_is_freed_without_the_cycle_collector(load, serve, files, request, fields, read):
    url = serve(load(files["target"], files["good"])).base_url
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = alive()
    for _ in range(3):
        with contextlib.closing(HTTPConnection(url.host, url.port)) as client:
            client.request("POST", "/v1/chat/completions", json.dumps({"messages": HI} | fields))
            with client.getresponse() as response:
                response.read(read)
    wait_until(lambda: alive() <= before)


def test_cached_prompts_take_nothing_from_malloc(load, serve, files, request):
    http, prompts = (
        serve(load(files["target"], parallel=1)),
        [noise(200, seed) for seed in range(6)],
    )
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    for prompt in *prompts, prompts[0]:
        reply = http.post("/completion", json={"prompt": prompt, "n_predict": 1}).json()
    traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, states.__file__)])
    assert reply["tokens_cached"] == 199
    assert sum(trace.size for trace in traces.traces) < 10_000


def test_embedding_texts_of_new_lengths_leaves_no_new_types(load, serve, files):
    http = serve(load(files["target"]))

    def types_after(lengths):
        assert http.post("/v1/embeddings", json={"input": ["x" * n for n in lengths]}).is_success
        gc.collect()
        return sum(issubclass(type(each), type) for each in gc.get_objects())

    assert types_after([1]) + 10 > types_after(range(2, 50))
