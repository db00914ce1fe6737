"""Shares a test's cases between the quick and the slow tests."""

import pytest


def slow_except(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
