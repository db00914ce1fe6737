import collections

from hypothesis import given
from hypothesis import strategies as st

from localspec.backend.step.ngram import NgramIndex

TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=80)


def test_the_longest_match_comes_first():
    index = NgramIndex()
    index.extend([1, 2, 3, 7, 9, 2, 3, 8, 1, 2])
    assert index.continuations([8, 1, 2, 3]) == [[7, 3, 1, 2], [8, 2, 1, 2]]
    assert index.continuations([5]) == []


@given(TOKENS, TOKENS, st.integers(0, 80))
def test_it_finds_the_last_occurrences_of_the_longest_ngram(corpus, suffix, split):
    index = NgramIndex()
    index.extend(corpus[:split])
    index.extend(corpus[split:])
    for n in (10, 4, 2, 1):
        places = [at for at in range(n, len(corpus)) if corpus[at - n : at] == suffix[-n:]][-6:]
        if places:
            break
    expected = collections.Counter(corpus[at] for at in places)
    found = index.continuations(suffix)
    assert len(found) == min(3, len(expected))
    assert all((count, total) == (expected[t], len(places)) for t, _, count, total in found)
