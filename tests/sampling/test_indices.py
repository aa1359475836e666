from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import RandomSampler

from omniloader import OmniSampler, ProportionalStrategy, ShuffledSampler, SizedSampler, epoch_seed
from tests.helpers import at_epoch


def test_seeds_differ_by_run_epoch_and_purpose():
    seeds = [epoch_seed(s, e, p) for s in range(20) for e in range(20) for p in ("a", "b", "")]
    assert len(set(seeds)) == len(seeds)
    assert all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds)


def test_shuffles_are_uniform():
    sampler = ShuffledSampler(3)
    counts = Counter(tuple(at_epoch(sampler, epoch)) for epoch in range(3000))
    assert len(counts) == 6
    assert all(430 < count < 570 for count in counts.values())


def test_sized_sampler_is_checked_at_run_time():
    assert all(
        isinstance(s, SizedSampler) for s in (range(2), RandomSampler([0]), ShuffledSampler(2))
    )
    assert not isinstance(iter([0]), SizedSampler)


@given(st.integers(1, 12), st.integers(1, 15), st.booleans())
def test_ranks_get_equal_shares(size, ranks, drop_last):
    strategy = ProportionalStrategy([size])
    samplers = [OmniSampler(strategy, 2, ranks, rank, drop_last) for rank in range(ranks)]
    share = size // ranks if drop_last else -(-size // ranks)
    assert {len(sampler) for sampler in samplers} == {share}
    dealt = np.array([list(sampler) for sampler in samplers]).T.ravel().tolist()
    assert dealt == (strategy.epoch_indices(2) * ranks)[: share * ranks]


def test_bad_ranks_and_epochs_are_named():
    strategy = ProportionalStrategy([4])
    with pytest.raises(ValueError, match="rank must be below num_replicas=2"):
        OmniSampler(strategy, num_replicas=2, rank=2)
    with pytest.raises(ValueError, match="needs a rank"):
        OmniSampler(strategy, num_replicas=2)
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        ShuffledSampler(3).set_epoch(-1)
