"""Every format on every instruction set, against the weights as ggml dequantises them."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from localspec_registry.metadata.header import BLOCKS
from tests.support.kernels.driver import Tensor, multiplied_types, type_name

# Their quantisers take seconds to start.
GRIDS = (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S)


@pytest.fixture(params=multiplied_types(), ids=type_name)
def kind(request):
    """A type that a new llama.cpp brings fails these tests until it has a kernel."""
    return request.param


@pytest.fixture
def random(kind):
    return np.random.default_rng(kind)


@functools.cache
def random_blocks(kind, least, most):
    """Blocks of random bytes whose largest weight lies within these bounds."""
    blocks = np.random.default_rng(0).integers(0, 256, (2000, BLOCKS[kind][1]), np.uint8)
    with np.errstate(invalid="ignore"):
        peaks = np.abs(Tensor(kind, blocks).values()).max(1)
    return blocks[(least <= peaks) & (peaks <= most)]


def of_blocks(kind, blocks, random, shape):
    chosen = random.integers(len(blocks), size=(*shape[:-1], shape[-1] // BLOCKS[kind][0]))
    return Tensor(kind, blocks[chosen].reshape(*shape[:-1], -1))


def matrix_of(kind, random, *shape):
    """Its blocks are of very different sizes."""
    if kind in GRIDS:
        return of_blocks(kind, random_blocks(kind, 0.5, 10), random, shape)
    sizes = random.uniform(0.1, 2, (*shape[:-1], shape[-1] // 8)).repeat(8, -1)
    return Tensor.of(random.normal(0.2, 1, shape) * sizes, kind)


def weights_of(kind, random, *shape):
    """Its width is ragged."""
    span = max(8, BLOCKS[kind][0])
    width = span * int(random.integers(1, 4 if span > 32 else 6))
    return matrix_of(kind, random, *shape, width), width


def unrounded(random, *shape):
    """Activations that rounding to bytes leaves as they are, so that no error can hide there."""
    blocks = random.integers(-127, 128, (*shape[:-1], -(-shape[-1] // 32), 32)).astype(np.float32)
    blocks[..., 5] = random.choice([-127, 127], blocks.shape[:-1])
    blocks *= 2.0 ** random.integers(-9, -5, (*blocks.shape[:-1], 1))
    return blocks.reshape(*shape[:-1], -1)[..., : shape[-1]]


def assert_product(result, rows, weights):
    # One wrong weight is some 20 times this. Formats with two wide parts, as Q6_K, need it all.
    tolerance = 1e-4 * np.abs(rows) @ np.abs(weights).swapaxes(-1, -2)
    assert (np.abs(result - rows @ weights.swapaxes(-1, -2)) <= tolerance).all()


def test_each_weight_is_read_as_ggml_reads_it_whatever_the_bytes(driver, kind, random):
    span = BLOCKS[kind][0]
    width, group = max(span, 32), min(span, 32)
    weights = of_blocks(kind, random_blocks(kind, 0, 1e6), random, (96, width))
    expected = weights.values().reshape(-1, group)
    result = driver.multiply(weights, np.eye(width, dtype=np.float32)).T.reshape(-1, group)
    tolerance = 2e-3 * np.abs(expected).max(1, keepdims=True) + 1e-30
    assert (np.abs(result - expected) <= tolerance).all()


def test_any_number_of_rows_and_outputs(driver, kind, random):
    for count in (1, 2, 3, 4, 7, 8, 11, 16, 31, 32, 33, 40, 41, 83):
        weights, width = weights_of(kind, random, int(random.integers(1, 80)))
        rows = unrounded(random, count, width)
        assert_product(driver.multiply(weights, rows), rows, weights.values())


def test_wide_rows_are_prepared_in_segments(driver, kind, random):
    weights, rows = matrix_of(kind, random, 5, 1280), unrounded(random, 7, 1280)
    assert_product(driver.multiply(weights, rows), rows, weights.values())


def test_the_largest_codes_do_not_overflow(driver, kind, random):
    signs = np.array([[1], [-1]], np.float32)
    edge = np.tile([0, *[1] * 15], 16)
    values = np.vstack([signs * np.ones(256), signs * edge, signs * (2 * edge - 1)])
    weights = matrix_of(kind, random, 200, 256) if kind in GRIDS else Tensor.of(values, kind)
    rows = signs * np.full(256, 127, np.float32)
    assert_product(driver.multiply(weights, rows), rows, weights.values())


def test_activations_are_rounded_to_the_nearest_of_their_own_scale(driver, kind, random):
    weights = matrix_of(kind, random, 9, 256)
    blocks = random.normal(size=(3, 8, 32)).astype(np.float32)
    blocks[0, 0] *= 50
    blocks[1, 3] = 0
    steps = np.abs(blocks).max(-1, keepdims=True) / 127 + 1e-30
    rounded = blocks if BLOCKS[kind][0] == 1 else np.rint(blocks / steps) * steps
    result = driver.multiply(weights, blocks.reshape(3, -1))
    assert_product(result, rounded.reshape(3, -1), weights.values())


def test_a_row_has_the_same_bits_alone_or_among_others(driver, kind, random):
    weights, width = weights_of(kind, random, 37)
    rows = random.normal(size=(45, width)).astype(np.float32)
    together = driver.multiply(weights, rows)
    for part in (slice(0, 1), slice(44, 45), slice(3, 5), slice(10, 27), slice(2, 6), slice(7, 18)):
        assert np.array_equal(driver.multiply(weights, rows[part]), together[part])


def test_a_row_that_is_not_a_number_stays_so_and_harms_no_other(driver, kind, random):
    weights, width = weights_of(kind, random, 8)
    rows = unrounded(random, 3, width)
    rows[1, 2] = np.nan
    result = driver.multiply(weights, rows)
    assert np.isnan(result[1]).all()
    assert_product(result[::2], rows[::2], weights.values())


def test_a_stack_of_matrices_is_broadcast(driver, kind, random):
    weights, width = weights_of(kind, random, 3, 19)
    rows = unrounded(random, 2, 6, 5, width)
    assert_product(driver.multiply(weights, rows), rows, weights.values().repeat(2, 0))


@pytest.mark.parametrize("inputs", [1, 3])
def test_each_token_uses_its_own_experts(driver, kind, random, inputs):
    for tokens in (1, 2, 9, 33, 70):
        weights, width = weights_of(kind, random, 5, int(random.integers(2, 50)))
        rows = unrounded(random, tokens, inputs, width)
        ids = np.array([random.permutation(5)[:3] for _ in range(tokens)], np.int32)
        ids[-1, 1] = -1
        chosen = weights.values()[ids] * (ids >= 0)[..., None, None]
        result = driver.multiply_experts(weights, rows, ids)
        assert_product(result[:, :, None], rows[:, :, None], chosen)


def test_any_range_of_the_original_bytes_can_be_read_back(driver, kind, random):
    weights, _ = weights_of(kind, random, 2, 35)
    weights.data[:] = random.integers(0, 256, weights.data.shape)
    original = weights.data.tobytes()
    assert driver.round_trip(weights, 0, len(original)) == original
    for start in random.integers(0, len(original) - 301, 5):
        assert driver.round_trip(weights, start, 301) == original[start : start + 301]


@pytest.mark.parametrize("count", [1, 8, 50])
def test_the_bits_do_not_depend_on_the_threads(teams, count):
    random = np.random.default_rng(count)
    weights = Tensor.of(random.normal(size=(2500, 256)), Type.Q4_K)
    rows = random.normal(size=(count, 256)).astype(np.float32)
    alone, *others = (team.multiply(weights, rows) for team in teams)
    assert all(np.array_equal(other, alone) for other in others)
