"""Small operations share a barrier only where one slice of the tokens needs no other."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from localspec.backend import kernels
from localspec.backend.ffi import native

TOKENS, WIDTH = 64, 2048
VALUES = np.arange(TOKENS * WIDTH, dtype=np.float32).reshape(TOKENS, WIDTH)


class Memory(ctypes.Structure):
    """As `ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments):
    """A whole number is a pointer or a length."""
    typed = [c_int64(each) if isinstance(each, int) else each for each in arguments]
    return native.ggml(name, c_void_p, *map(type, typed))(*typed)


class Graph:
    def __init__(self):
        self.context = call("ggml_init", Memory(8 << 20))

    def op(self, name, *arguments):
        return call(f"ggml_{name}", self.context, *arguments)

    def tensor(self, values):
        kind = c_int(Type.I32 if values.dtype == np.int32 else Type.F32)
        tensor = self.op(f"new_tensor_{values.ndim}d", kind, *values.shape[::-1])
        ctypes.memmove(call("ggml_get_data", tensor), values.tobytes(), values.nbytes)
        return tensor

    def run(self, *nodes):
        """Gives the first node's values."""
        graph = self.op("new_graph")
        for node in nodes:
            call("ggml_build_forward_expand", graph, node)
        kernels.start()
        backend = call("ggml_backend_init_by_name", c_char_p(b"localspec"), 0)
        registry = call("ggml_backend_reg_by_name", c_char_p(b"localspec"))
        native.get_proc_address(registry, "ggml_backend_set_n_threads", None, c_void_p, c_int)(
            backend, 4
        )
        call("ggml_backend_graph_compute", backend, graph)
        call("ggml_backend_free", backend)
        data = ctypes.string_at(call("ggml_get_data", nodes[0]), VALUES.nbytes)
        return np.frombuffer(data, np.float32).reshape(VALUES.shape)


@pytest.fixture
def graph():
    yield (graph := Graph())
    call("ggml_free", graph.context)


def test_rows_that_are_gathered_from_other_tokens_are_waited_for(graph):
    doubled = graph.op("scale", graph.tensor(VALUES), c_float(2))
    backwards = graph.tensor(np.arange(TOKENS, dtype=np.int32)[::-1])
    assert np.array_equal(graph.run(graph.op("get_rows", doubled, backwards)), 2 * VALUES[::-1])


@pytest.mark.parametrize(
    ("width", "skipped"), [(WIDTH, 0), (WIDTH, 4), (WIDTH // 2, TOKENS // 2)], ids=str
)
def test_memory_is_used_again_only_once_every_token_has_read_it(graph, width, skipped):
    whole = graph.tensor(np.vstack([VALUES, VALUES]))
    doubled = graph.op("scale", graph.op("view_2d", whole, WIDTH, TOKENS, 4 * WIDTH, 0), c_float(2))
    again = graph.op("view_2d", whole, width, TOKENS, 4 * width, 4 * WIDTH * skipped)
    overwritten = graph.op("scale_inplace", again, c_float(-1))
    assert np.array_equal(graph.run(doubled, overwritten), 2 * VALUES)
