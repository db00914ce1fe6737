"""Talks to `driver.cpp`, and has ggml quantise and dequantise for reference.

A request is 64-bit numbers: the kind, three parameters, the result's tensor and six sources. A
tensor is its type (-1 for none), lengths, strides and size, and then its bytes.
"""

import struct
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.backend.ffi.native import ggml
from localspec.generated.weights import quantised
from localspec_registry.metadata.header import BLOCKS

_MUL_MAT, _MUL_MAT_ID, _ATTENTION, _ROUND_TRIP, _DELTA_NET = range(5)
_ARRAY_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32, "uint8": Type.I8}


def type_name(kind):
    return ggml("ggml_type_name", c_char_p, c_int)(kind).decode()


def multiplied_types():
    """The types of weights for which ggml's CPU back end has a dot product."""
    traits = ggml("ggml_get_type_traits_cpu", POINTER(c_void_p), c_int)
    return [kind for kind in BLOCKS if traits(kind)[1]]


@dataclass
class Tensor:
    """`data` has a row's bytes on its last axis. `axes` reorders the others, as a view does."""

    type: int
    data: np.ndarray
    axes: tuple = None

    @classmethod
    def of(cls, values, kind=None, axes=None):
        values = np.ascontiguousarray(values)
        if kind is None:
            return cls(_ARRAY_TYPES[values.dtype.name], values.view(np.uint8), axes)
        return cls(kind, quantised(values, kind), axes)

    def values(self):
        """As ggml dequantises them, before `axes`."""
        if self.type == Type.F32:
            return self.data.view(np.float32).astype(float)
        span, size = BLOCKS[self.type]
        out = np.empty((*self.data.shape[:-1], self.data.shape[-1] // size * span), np.float32)
        name = {Type.F16: "ggml_fp16_to_fp32_row", Type.BF16: "ggml_bf16_to_fp32_row"}.get(
            self.type, "dequantize_row_" + type_name(self.type)
        )
        ggml(name, None, c_void_p, c_void_p, c_int64)(
            self.data.ctypes.data, out.ctypes.data, out.size
        )
        return out.astype(float)

    def encoded(self):
        span, size = BLOCKS[self.type]
        view = self.data.transpose(*self.axes, -1) if self.axes else self.data
        lengths = [view.shape[-1] // size * span, *view.shape[-2::-1], 1, 1, 1][:4]
        strides = [size, *view.strides[-2::-1], *[view.nbytes] * 3][:4]
        head = struct.pack("10q", self.type, *lengths, *strides, view.nbytes)
        return head + self.data.tobytes()


class Driver:
    def __init__(self, command, threads):
        self.command, command = command, [*command, str(threads)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def multiply(self, weights, rows):
        shape = (*rows.shape[:-1], weights.data.shape[-2])
        return self._floats(_MUL_MAT, shape, [weights, Tensor.of(rows)])

    def multiply_experts(self, weights, rows, ids):
        shape = (*ids.shape, weights.data.shape[-2])
        return self._floats(_MUL_MAT_ID, shape, [weights, Tensor.of(rows), Tensor.of(ids)])

    def attend(self, queries, keys, values, mask, scale, cap=0.0, sinks=None, cells=None):
        """Queries are rows by heads by size, and keys and values cells by heads by size."""
        swapped = [Tensor(t.type, t.data, (1, 0)) for t in (Tensor.of(queries), keys, values)]
        rest = [None if array is None else Tensor.of(array) for array in (mask, sinks, cells)]
        parameters = np.array([scale, 0, cap], np.float32).view(np.int32)
        shape = (*queries.shape[:2], values.values().shape[-1])
        return self._floats(_ATTENTION, shape, swapped + rest, parameters)

    def delta_net(self, inputs, states, arity=0):
        """Gives the outputs and the new states. Each of the inputs is tokens by heads by size."""
        sources = [Tensor.of(array) for array in (*inputs, states.reshape(1, -1))]
        outputs = np.full(inputs[2].shape, np.nan, np.float32)
        both = np.frombuffer(self._ask(_DELTA_NET, outputs, sources, (arity, 0, 0)), np.float32)
        outputs, after = np.split(both, [outputs.size])
        return outputs.reshape(inputs[2].shape), after.reshape(states.shape)

    def round_trip(self, weights, start, size):
        return self._ask(_ROUND_TRIP, np.zeros(size, np.uint8), [weights], (start, 0, 0))

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def _floats(self, kind, shape, sources, parameters=(0, 0, 0)):
        result = self._ask(kind, np.full(shape, np.nan, np.float32), sources, parameters)
        return np.frombuffer(result, np.float32).reshape(shape)

    def _ask(self, kind, result, sources, parameters):
        tensors = [Tensor.of(result), *sources, *[None] * (6 - len(sources))]
        parts = (tensor.encoded() if tensor else struct.pack("q", -1) for tensor in tensors)
        self._process.stdin.write(struct.pack("4q", kind, *parameters) + b"".join(parts))
        self._process.stdin.flush()
        return self._process.stdout.read(*struct.unpack("q", self._process.stdout.read(8)))
