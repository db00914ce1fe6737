"""Attention on every instruction set, against a plain one in double precision."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.kernels.driver import Tensor


@dataclass
class Case:
    queries: np.ndarray
    keys: Tensor
    values: Tensor
    mask: np.ndarray

    @classmethod
    def of(cls, random, kind, size, rows, cells, heads=2, group=2, value_size=None):
        """The rows are the last cells, and see the text before them but for some holes."""
        seen = np.tri(rows, cells, cells - rows, bool) & (random.random(cells) > 0.1)
        seen[:, -rows:] &= random.random((rows, rows)) > 0.3
        seen[:, -rows:] |= np.eye(rows, dtype=bool)
        sizes = 4.0 ** random.integers(-2, 3, (cells, heads, 1))
        return cls(
            random.normal(0, 2, (rows, heads * group, size)).astype(np.float32),
            Tensor.of(random.normal(size=(cells, heads, size)), kind),
            Tensor.of(random.normal(0.3, 1, (cells, heads, value_size or size)) * sizes, kind),
            np.where(seen, 0, -np.inf).astype(np.float16),
        )

    def run(self, driver, **options):
        scale = self.queries.shape[-1] ** -0.5
        return driver.attend(self.queries, self.keys, self.values, self.mask, scale, **options)

    def expected(self, cap=0.0, sinks=None):
        group = self.queries.shape[1] // self.keys.data.shape[1]
        keys, values = (cache.values().repeat(group, 1) for cache in (self.keys, self.values))
        scores = np.einsum("rhd,chd->rhc", self.queries, keys) / keys.shape[-1] ** 0.5
        weights = np.exp((cap * np.tanh(scores / cap) if cap else scores) + self.mask[:, None])
        totals = weights.sum(-1) + (0 if sinks is None else np.exp(sinks))
        return np.einsum("rhc,chd->rhd", weights, values) / totals[..., None]

    def with_cells(self, order):
        keys, values = (
            replace(cache, data=cache.data[order]) for cache in (self.keys, self.values)
        )
        return Case(self.queries, keys, values, self.mask[:, order])


def assert_close(result, expected):
    # The values reach about 60, and the sums keep some 17 bits of that.
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-3, equal_nan=False)


@pytest.fixture(params=[Type.F16, Type.Q8_0], ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.mark.parametrize("size", [64, 128, 256])
def test_any_number_of_rows_cells_and_grouped_heads(driver, kind, size):
    random = np.random.default_rng(size)
    for rows in range(1, 34):
        cells, group = rows + int(random.integers(0, 100)), int(random.choice([1, 2, 3, 7]))
        case = Case.of(random, kind, size, rows, cells, int(random.integers(1, 3)), group)
        assert_close(case.run(driver), case.expected())


def test_one_head_for_very_many_queries_with_values_of_another_size(driver, kind):
    case = Case.of(np.random.default_rng(1), kind, 192, 2, 30, heads=1, group=100, value_size=128)
    assert_close(case.run(driver), case.expected())


def test_sinks_a_cap_and_a_mask_of_finite_numbers(driver, kind):
    random = np.random.default_rng(2)
    case, sinks = Case.of(random, kind, 64, 5, 40), random.normal(3, 2, 4).astype(np.float32)
    case.mask[:, ::3] += random.normal(size=(5, 14)).astype(np.float16)
    assert_close(case.run(driver, sinks=sinks), case.expected(sinks=sinks))
    assert_close(case.run(driver, cap=2.0), case.expected(cap=2.0))


def test_a_list_of_cells_stands_for_the_cache(driver, kind):
    random = np.random.default_rng(3)
    case, cells = Case.of(random, kind, 64, 3, 50), random.permutation(50).astype(np.int32)
    listed = replace(case, mask=case.mask[:, cells])
    assert np.array_equal(listed.run(driver, cells=cells), case.run(driver))


def test_a_row_that_sees_nothing_gives_zeros(driver, kind):
    case = Case.of(np.random.default_rng(4), kind, 64, 1, 5)
    case.mask[:] = -np.inf
    assert not case.run(driver).any()


@pytest.mark.parametrize("size", [64, 128])
def test_the_bits_depend_on_neither_the_order_of_cells_nor_the_other_rows(driver, kind, size):
    random = np.random.default_rng(5)
    case = Case.of(random, kind, size, 9, 700)
    # Some scores are equal, so that weights are round numbers and products could tie in rounding.
    case.queries[::2] = 0
    together = case.run(driver)
    assert_close(together, case.expected())
    assert np.array_equal(case.with_cells(random.permutation(700)).run(driver), together)
    for row in (0, 3, 8):
        alone = replace(case, queries=case.queries[[row]], mask=case.mask[[row]])
        seen = random.permutation(np.flatnonzero(alone.mask[0] == 0))
        assert np.array_equal(alone.with_cells(seen).run(driver)[0], together[row])


@pytest.mark.parametrize(
    ("rows", "cells", "heads", "group"),
    [(1, 300, 8, 4), (1, 2500, 3, 3), (2, 1100, 35, 1), (9, 1500, 2, 7), (2, 1300, 1, 100)],
)
def test_the_bits_do_not_depend_on_how_threads_share_heads_queries_and_cells(
    teams, kind, rows, cells, heads, group
):
    random = np.random.default_rng(cells)
    case = Case.of(random, kind, 64, rows, cells, heads, group)
    case.queries[1::2] = 0
    # Each row sees other cells in the last half, as when several texts share a pass.
    case.mask[:, cells // 2 : -rows][
        random.random((rows, cells - cells // 2 - rows)) < 0.1
    ] = -np.inf
    options = {"cap": 5.0, "sinks": random.normal(3, 2, heads * group).astype(np.float32)}
    alone = case.run(teams[0], **options)
    # Thousands of cells with even weights each add a rounding.
    np.testing.assert_allclose(alone, case.expected(**options), atol=5e-3, equal_nan=False)
    for team in teams[1:]:
        assert np.array_equal(case.run(team, **options), alone)
