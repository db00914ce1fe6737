"""The gated delta net's recurrence, on every instruction set."""

import numpy as np
import pytest

HEADS, KEY_HEADS = 4, 2


def case(count, size):
    """The queries, keys, values, gates and betas, and then the states."""
    normal = np.random.default_rng([count, size]).standard_normal
    queries, keys = normal((2, count, KEY_HEADS, size), np.float32) / np.float32(size**0.5)
    gates, betas = np.abs(normal((2, count, HEADS, 1), np.float32)) / 3
    inputs = queries, keys, normal((count, HEADS, size), np.float32), -gates, betas
    return inputs, normal((HEADS, size, size), np.float32)


@pytest.mark.parametrize("size", [16, 48, 128])
def test_it_is_the_delta_rule(driver, size):
    inputs, states = case(9, size)
    outputs, after = driver.delta_net(inputs, states)
    states = states.astype(float)
    for output, query, key, value, gate, beta in zip(outputs, *inputs, strict=True):
        query, key = (np.tile(each, (HEADS // KEY_HEADS, 1)) for each in (query, key))
        states *= np.exp(gate)[..., None]
        correction = beta * (value - np.einsum("hvk,hk->hv", states, key))
        states += correction[..., None] * key[:, None]
        assert np.allclose(output, np.einsum("hvk,hk->hv", states, query) / size**0.5, atol=1e-5)
    assert np.allclose(after, states, atol=1e-5)


@pytest.mark.parametrize(("count", "arity"), [(1, 1), (40, 1), (12, 2), (40, 2), (20, 5)])
def test_each_token_of_a_tree_has_the_bits_of_its_own_path(driver, count, arity):
    inputs, states = case(count, 32)
    outputs, after = driver.delta_net(inputs, states, arity)
    plain = {-1: states}
    for token in range(count):
        parent = (token - 1) // arity if token else -1
        [output], plain[token] = driver.delta_net([each[[token]] for each in inputs], plain[parent])
        assert np.array_equal(outputs[token], output)
    assert np.array_equal(after, plain[count - 1])
