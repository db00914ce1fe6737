"""The sequence ids and positions that a tree gets in a batch."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.api.model import engine_of
from localspec.backend.interface import MAX_BRANCHES, SeqBatch
from localspec.backend.kv.batch import Batch
from localspec.backend.kv.branches import BranchSeqPool

FORMS = st.lists(st.integers(0, 99), min_size=4, max_size=4)


@pytest.fixture
def added(load, files):
    """Adds a tree with a main chain of four, and gives each token's position and sequence ids."""
    handle = engine_of(load(files["target"])).target.handle

    def add(form, seq_id, microsoft_stl=False):
        parents = [-1, 0, 1, 2, *(n % index for index, n in enumerate(form, start=4))]
        batch, pool = Batch(8, 1 + MAX_BRANCHES), BranchSeqPool(handle, range(12, 23), True)
        pool.microsoft_stl = microsoft_stl
        owners = batch.add_tree(SeqBatch(None, range(8), 8, parents, 4), seq_id, 100, pool)
        ids = [batch.native.seq_id[n][: batch.native.n_seq_id[n]] for n in range(8)]
        return parents, owners, batch.native.pos[:8], ids

    return add


@given(form=FORMS)
def test_a_token_shares_a_sequence_with_its_ancestors_and_no_other_earlier_token(added, form):
    parents, owners, positions, ids = added(form, 2)
    assert owners == [2, 2, 2, 2, 12, 13, 14, 15]
    for index in range(8):
        lineage = [index]
        while lineage[-1]:
            lineage.append(parents[lineage[-1]])
        assert positions[index] == 99 + len(lineage)
        assert [n for n in range(8) if owners[index] in ids[n] and n <= index] == lineage[::-1]


@given(form=FORMS, seq_id=st.integers(0, 11), microsoft=st.booleans())
def test_a_tokens_first_sequence_does_not_depend_on_the_form(added, form, seq_id, microsoft):
    """The loop follows the insertion into each library's `unordered_set`."""
    _, owners, _, ids = added(form, seq_id, microsoft)
    buckets = 8 if microsoft else 13
    for owner, given_order in zip(owners, ids, strict=True):
        order = []
        for each in given_order:
            alike = (n for n, other in enumerate(order) if (other - each) % buckets == 0)
            order.insert(next(alike, len(order) if microsoft else 0), each)
        assert order[0] == owner
