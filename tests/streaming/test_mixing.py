from collections import Counter
from itertools import islice

import numpy as np
import pytest

from omniloader import Buckets, Mix, Packs, Shards, StreamLoader
from tests.helpers import flat
from tests.streaming.common import ids, mix, resumed, shards, stream


def reading_order(source, count, **options):
    loader = StreamLoader(source, Buckets(1), int, shuffle=False, window=1, **options)
    return np.array(flat(islice(loader, count)))


def test_shares_are_of_tokens_at_every_point():
    lengths = reading_order(Mix([[10], [1000], [70]], [2, 2, 1]), 2000)
    for length, share in [(10, 0.4), (1000, 0.4), (70, 0.2)]:
        assert (
            abs(np.cumsum(lengths * (lengths == length)) - share * lengths.cumsum()).max() <= 1000
        )


def test_shares_may_be_of_samples():
    lengths = reading_order(Mix({"a": [10], "b": [1000]}, {"b": 1, "a": 3}, by="samples"), 400)
    assert abs(np.cumsum(lengths == 10) - 0.75 * np.arange(1, 401)).max() <= 1


def test_skipped_tokens_do_not_count_towards_a_share():
    source = Mix({"a": [5, 900], "b": [4]}, [1, 1])
    loader = StreamLoader(source, Packs(20, oversize="skip"), int, window=90)
    served = Counter(flat(islice(loader, 400)))
    a, b = loader.counts["a"], loader.counts["b"]
    assert (a["tokens"], b["tokens"]) == (5 * served[5], 4 * served[4])
    assert a["tokens"] == pytest.approx(b["tokens"], rel=0.03)
    assert a["skipped"] >= 900 * (served[5] - 1)


def switch(tokens):
    return [1, 0] if tokens < 1200 else [0, 1]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_schedule_follows_the_tokens_of_all_ranks(ranks):
    lengths = reading_order(Mix([[2] * 9, [3] * 9], switch), 700, num_replicas=ranks, rank=0)
    assert Counter(lengths.tolist())[2] == 600 // ranks


def test_a_schedule_carries_over_to_other_ranks():
    def make(ranks):
        source = Mix([[2] * 1000, [3] * 1000], switch)
        options = {"window": 10, "num_replicas": ranks}
        return [StreamLoader(source, Buckets(1), int, rank=r, **options) for r in range(ranks)]

    before = make(4)
    served = flat(flat(islice(loader, 55)) for loader in before)
    states = [loader.state_dict() for loader in before]
    served += flat(flat(islice(resumed(loader, states), 400)) for loader in make(2))
    assert served.count(2) == 600


def test_a_source_starts_again_in_a_new_order():
    source = Mix([Shards(range(12), lambda n: [n], interleave=1)], [1])
    served = flat(islice(StreamLoader(source, Buckets(1), int, window=1), 36))
    laps = {tuple(served[at : at + 12]) for at in (0, 12, 24)}
    assert [sorted(lap) for lap in laps] == [list(range(12))] * 3


def test_iterating_again_continues_in_the_same_epoch():
    loader, served = stream(mix()), []
    for epoch in range(4):
        loader.set_epoch(epoch)
        served += islice(loader, 7)
    assert loader.epoch == 0
    assert ids(served) == ids(islice(stream(mix()), 28))


def test_a_source_smaller_than_the_ranks_is_shared_by_laps():
    source = Mix([[7], [2] * 20], [1, 1])
    assert all(7 in reading_order(source, 20, num_replicas=4, rank=rank) for rank in range(4))


@pytest.mark.parametrize("empty", [shards(0, 0), [{"ids": []}]])
def test_a_source_without_tokens_is_an_error_and_not_a_hang(empty):
    with pytest.raises(ValueError, match="source 'b' of the Mix yields no tokens"):
        next(iter(stream(Mix({"a": shards(5), "b": empty}, [1, 1]))))
