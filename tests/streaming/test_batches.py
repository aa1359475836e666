"""What one process serves."""

import json
import threading
import weakref
from collections import Counter
from contextlib import nullcontext
from itertools import islice, repeat

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omniloader import (
    Buckets,
    Budget,
    FixedLength,
    Loader,
    Mix,
    NativeLength,
    PackedCollator,
    Packs,
    Policy,
    Shards,
    StreamLoader,
    TieredLength,
)
from omniloader._run.loader import server_of
from tests.helpers import chunks, flat
from tests.streaming.common import (
    POLICIES,
    all_tokens,
    counted,
    ids,
    in_lists,
    mix,
    read,
    shards,
    stream,
    tokens,
)

sizes = st.lists(st.integers(0, 25), min_size=1, max_size=6).filter(any)


class Pairs(Policy):
    def cut(self, lengths):
        return np.argsort(lengths, kind="stable"), [*range(0, len(lengths), 2), len(lengths)]


@settings(max_examples=60)
@given(
    sizes,
    st.sampled_from([*POLICIES.values(), Pairs()]),
    st.integers(3, 40),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([{}, {"group_by": "kind"}, {"group_by": "kind", "same_group": True}]),
    st.sampled_from([1, 1, 2, 5]),
)
def test_every_token_comes_once(sizes, policy, window, interleave, shuffle, groups, lanes):
    source = shards(*sizes, interleave=interleave)
    loader = stream(source, policy, window=window, shuffle=shuffle, grid_size=lanes, **groups)
    batches, everything = list(loader), all_tokens(source)
    served, (counts,) = tokens(batches), loader.counts.values()
    assert (served, counts["tokens"], counts["skipped"]) == (everything, len(everything), 0)
    assert counts["samples"] == sum(each["ids"][0] % 100 == 0 for each in flat(batches))
    for batch in batches:
        lengths = [len(sample["ids"]) for sample in batch]
        size = sum(lengths) if policy.packed else max(lengths) * len(batch)
        assert size <= getattr(policy, "max_tokens", 60)
    steps = [[batch for batch, _ in step] for step in loader.replace().steps("samples")]
    assert flat(steps) == batches
    # Only the last step of a key can lack batches, and only if it has too few samples to fill it.
    assert sum(len(step) < lanes for step in steps) <= (3 if "same_group" in groups else 1)
    assert all(len(step) == lanes or len(flat(step)) < lanes for step in steps)
    for step in (steps if "same_group" in groups else chunks(batches, 1)) if groups else ():
        assert len({sample["kind"] for sample in flat(step)}) == 1


@settings(max_examples=30)
@given(sizes, st.sampled_from(list(POLICIES)), st.integers(3, 20), st.integers(1, 3))
def test_uneven_ranks_serve_everything_in_any_number_of_lanes(sizes, policy, window, width):
    options = {"window": window, "num_replicas": 2, "grid_size": 2 * width, "tail": "uneven"}
    ranks = [stream(shards(*sizes), policy, rank=rank, **options) for rank in (0, 1)]
    assert tokens(flat(ranks)) == all_tokens(shards(*sizes))


@pytest.mark.parametrize("documents", [1, 5, 9])
def test_split_documents_are_cut_finer_rather_than_left_out_of_the_last_step(documents):
    data = [{"ids": list(range(16 * i, 16 * i + 16))} for i in range(documents)]
    batches = list(stream(data, "split", grid_size=7))
    assert (tokens(batches), len(batches) % 7) == (list(range(16 * documents)), 0)


def test_same_group_works_when_each_lane_reads_only_one_key():
    source = Shards(range(3), lambda key: [key] * 40)
    options = {"group_by": int, "same_group": True, "grid_size": 3, "window": 16}
    steps = chunks(list(in_lists(source, Buckets(2), lambda _: 1, **options)), 3)
    assert Counter(flat(flat(steps))) == {0: 40, 1: 40, 2: 40}
    assert all(len({*flat(step)}) == 1 for step in steps)


def test_the_length_is_found_in_the_sample():
    for sample in ({"input_ids": [1, 2], "labels": [3]}, {"x": np.ones(2), "y": 0}, [1, 2]):
        assert list(map(len, in_lists([sample] * 4, Budget(4)))) == [2, 2]


@pytest.mark.parametrize("wrap", [list, lambda data: Mix([data], [1], total_tokens=5)])
def test_a_sample_that_is_none_is_left_out_and_counted(wrap):
    loader = stream(wrap([{"ids": [1, 1]}, None, None, {"ids": [2, 2, 2]}]), window=2)
    with pytest.warns(UserWarning, match="position 1 of shard .* is None"):
        assert tokens(loader) == [1, 1, 2, 2, 2]
    assert counted(loader, "unreadable") == [2, 5, 0, 2]


@pytest.mark.parametrize("length", ["ids", lambda sample: sample["ids"]])
def test_a_sample_without_a_length_is_left_out_and_counted(length):
    data = [{"ids": [1], "kind": 0}, {"ids": None}, {"ids": [2, 2], "kind": 0}]
    loader = in_lists(data, Budget(9), length, group_by="kind")
    with pytest.warns(UserWarning, match="position 1 of shard .* has no length"):
        assert tokens(loader) == [1, 2, 2]
    assert counted(loader, "unreadable") == [2, 3, 0, 1]


@pytest.mark.parametrize("policy", [Budget(40), Packs(8, oversize="split")])
@pytest.mark.parametrize(
    "length", ["ids", lambda sample: sample["ids"], lambda sample: len(sample["ids"])]
)
def test_length_means_what_it_does_on_indexed_data(policy, length):
    data = list(read((0, 30)))
    streamed, indexed = (
        in_lists(data, policy, length),
        Loader(data, policy, length, collate_fn=list),
    )
    assert tokens(streamed) == tokens(indexed) == all_tokens(shards(30))
    assert counted(streamed) == counted(indexed)


def test_an_endless_stream_with_nothing_to_learn_is_an_error_and_not_a_hang(monkeypatch):
    with pytest.warns(UserWarning, match="is None"), pytest.raises(ValueError, match="`load`"):
        list(stream(mix(), load=lambda _: None))
    masked = Mix([[{"input_ids": [1, 2], "assistant_masks": [0, 0]}]], [1])
    loader = Loader(masked, Packs(8), causal=True, window=40)
    with pytest.warns(UserWarning, match="target"), pytest.raises(ValueError, match="mask"):
        next(loader.steps("next_tokens"))
    monkeypatch.setattr("omniloader.streaming._lane._MOST_LEFT_OUT", 100)
    with pytest.raises(ValueError, match=r"were all left out: the sample at .* is None"):
        next(iter(stream(Shards([0], lambda _: repeat(None)))))


@pytest.mark.parametrize(("lanes", "window"), [(4, 10_000), (16, 2500), (64, 1000)])
def test_the_default_window_shrinks_as_the_lanes_grow_whatever_the_ranks(lanes, window):
    source = Shards(range(lanes), lambda _: range(11_000))
    for ranks in (lanes // 2, lanes):
        options = {"grid_size": lanes, "num_replicas": ranks, "rank": 0, "tail": "uneven"}
        loader = in_lists(source, Buckets(100), lambda _: 1, **options)
        assert 0.9 * window < max(next(iter(loader))) < window


def test_a_stream_loader_serves_the_same_batches_as_lists():
    loader = StreamLoader(shards(9), Budget(40), "ids", window=12).replace(source=shards(30))
    assert list(loader) == list(stream(shards(30)))
    assert loader.counts == {
        0: {"samples": 30, "tokens": len(all_tokens(shards(30))), "skipped": 0}
    }


def test_indices_name_the_samples_and_padding_is_counted():
    loader = Loader(mix(), Budget(40), "ids", window=30, grid_size=2, collate_fn=list)
    served = list(islice(loader.with_indices(), 21))
    for indices, batch in served:
        for (source, shard, position), sample in zip(indices, batch, strict=True):
            assert json.loads(shard)[0] * 10_000 + position == sample["id"]
            assert source == "ab"[sample["id"] >= 100_000]
    sizes = [[len(sample["ids"]) for sample in batch] for _, batch in served]
    padding = sum(len(each) * max(each) - sum(each) for each in sizes)
    assert sum(each["padding"] for each in loader.counts.values()) == padding > 0


def test_a_rank_without_a_readable_batch_finds_a_spare_one():
    data = [None, {"ids": [1] * 9}]
    loader = stream(Shards([0], lambda _: data), "split")
    assert [(job.indices, job.samples) for job in server_of(loader).feed.spares()] == [
        ([(0, "0", 1)], [{"ids": [1] * size}]) for size in (8, 1)
    ]


def test_an_indexed_dataset_ends_at_its_len():
    class Cyclic(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index % 5

    assert sorted(flat(islice(StreamLoader(Cyclic(), Buckets(1), int), 9))) == [0, 1, 2, 3, 4]


def test_the_order_is_pinned():
    pinned = [[20000, 10001, 0], [1, 20001], [2, 3, 10000, 20003], [4], [10002, 20002]]
    assert ids(stream(shards(5, 3, 4), window=6, seed=7)) == pinned


def test_each_pass_is_the_next_epoch_and_seeds_do_not_overlap():
    loader = stream(shards(20, 20, 20))
    first, second = list(loader), list(loader)
    assert loader.epoch == 2
    assert sorted(ids(first)) != sorted(ids(second))
    assert second != list(stream(shards(20, 20, 20), seed=1))
    loader.set_epoch(0)
    assert (list(loader), list(loader)) == (first, second)
    assert loader.counts[0]["samples"] == 4 * 60


def test_asking_for_the_running_epoch_changes_nothing():
    loader = stream(shards(30))
    batches = iter(loader)
    first = next(batches)
    loader.set_epoch(0)
    assert loader.epoch == 0
    assert [first, *batches] == list(stream(shards(30)))
    assert loader.epoch == 1


def test_no_global_generator_is_touched():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    list(stream(shards(30, 30)))
    assert before[0].equal(torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_without_shuffling_shards_give_a_sample_in_turn():
    source = Shards(["abc", "d", "", "ef"], list, interleave=2)
    loader = in_lists(source, Buckets(1), len, shuffle=False, window=2)
    assert ["".join(flat(loader)) for _ in range(2)] == ["adbecf"] * 2


def test_batch_order_does_not_follow_length():
    batches = in_lists(range(1, 4001), Buckets(4), lambda n: n)
    means = [np.mean(batch) for batch in batches]
    assert abs(np.corrcoef(means[:-1], means[1:])[0, 1]) < 0.15


@pytest.mark.parametrize("remainder", ["single", "spread"])
def test_buckets_are_short_only_at_the_epochs_end(remainder):
    sizes = [
        len(batch) for batch in stream(shards(203), Buckets(8, remainder=remainder), window=20)
    ]
    assert sizes[:-3] == [8] * 23
    assert sum(sizes) == 203


def test_drop_last_drops_once_an_epoch_and_not_always_the_longest():
    loader = in_lists(range(1, 104), Buckets(10, drop_last=True), lambda n: n, window=27)
    first = list(loader)
    assert [len(batch) for batch in first] == [10] * 10
    assert loader.counts[0]["skipped"] == sum(range(104)) - sum(flat(first))
    assert {n for _ in range(20) for n in flat(loader)} == set(range(1, 104))


def test_the_least_full_batch_waits_for_company():
    assert list(map(len, in_lists([5] * 400, Budget(20), int, window=102))) == [4] * 100


@pytest.mark.parametrize("policy", [Buckets(4), Budget(4), Packs(4)])
def test_a_rare_key_waits_for_two_windows_only(policy):
    loader = in_lists(range(200), policy, lambda _: 1, window=20, group_by=lambda n: n == 3)
    assert 32 <= flat(loader).index(3) < 60


def test_keys_that_are_tensors_group_by_value():
    data = [{"ids": [1], "source": torch.tensor(i % 2)} for i in range(9)]
    batches = list(stream(data, Buckets(2), group_by="source"))
    assert len(batches) == 5
    assert all(batch[0]["source"] == batch[-1]["source"] for batch in batches)


@pytest.mark.parametrize(
    ("oversize", "pieces", "counts"),
    [
        ("split", [[0, 1, 2, 3], [4, 5, 6], [9, 9]], (2, 9, 0)),
        ("truncate", [[0, 1, 2, 3], [9, 9]], (2, 6, 3)),
        ("skip", [[9, 9]], (1, 2, 7)),
        ("alone", [[0, 1, 2, 3, 4, 5, 6], [9, 9]], (2, 9, 0)),
    ],
)
def test_a_long_sample_is_never_cut_silently(oversize, pieces, counts):
    loader = stream([{"ids": list(range(7))}, {"ids": [9, 9]}], Packs(4, oversize=oversize))
    with pytest.warns(UserWarning, match=f"{counts[2]} tokens") if counts[2] else nullcontext():
        assert sorted(sample["ids"] for sample in flat(loader)) == pieces
    assert counted(loader) == list(counts)
    list(loader)  # which warns no more


@pytest.mark.parametrize(
    ("options", "longest"),
    [
        ({"regime": NativeLength(4)}, 8),
        ({"regime": TieredLength([2, 6])}, 6),
        ({"regime": FixedLength(5)}, 5),
        ({"cost": np.square, "max_cost": 50}, 7),
    ],
)
def test_pieces_fit_after_rounding_and_under_a_cost(options, longest):
    batches = list(stream(shards(30), Budget(10, oversize="split", **options)))
    assert max(len(sample["ids"]) for sample in flat(batches)) == longest
    assert tokens(batches) == all_tokens(shards(30))


def test_text_is_cut_where_it_is_the_length():
    data = [{"text": "abcde", "tags": [1, 2, 3, 4, 5], "name": "doc-1"}]
    pieces = flat(in_lists(data, Packs(3, oversize="split"), "text", shuffle=False))
    assert {"text": "de", "tags": [4, 5], "name": "doc-1"} in pieces


def test_max_cost_holds_for_several_fields():
    data = np.random.RandomState(0).randint(1, 30, (300, 2)).tolist()
    policy = Budget(cost=lambda n: n[:, 0] * n[:, 1], max_cost=2000)
    loader = in_lists(data, policy, tuple, window=70)
    batches = list(loader)
    assert sorted(flat(batches)) == sorted(data)
    assert max(len(batch) * np.max(batch, axis=0).prod() for batch in batches) <= 2000
    assert loader.counts[0]["tokens"] == np.sum(data)


def test_lengths_may_be_seconds():
    data = [{"seconds": np.float32(n / 4)} for n in range(1, 40)]
    loader = in_lists(data, Budget(10.5), "seconds", window=9)
    assert all(len(b) * max(each["seconds"] for each in b) <= 10.5 for b in loader)
    assert counted(loader) == [39, 195, 0]


def test_load_and_collate_make_the_batch():
    loader = stream(
        [{"ids": [1, 2, 3, 4, 5]}],
        Packs(3, oversize="split"),
        load=lambda sample: {"input_ids": [10 * token for token in sample["ids"]]},
        collate_fn=PackedCollator(),
    )
    assert sorted(batch["input_ids"].tolist() for batch in loader) == [[[10, 20, 30]], [[40, 50]]]


def test_the_next_window_is_read_while_this_one_is_served():
    reached = threading.Event()

    def count(_):
        for n in range(1000):
            if n == 199:
                reached.set()
            yield n

    batches = iter(in_lists(Shards([0], count), Buckets(10), lambda _: 1, window=100))
    next(batches)
    assert reached.wait(30)


def test_about_two_windows_are_held():
    class Sample:
        pass

    alive = weakref.WeakSet()

    def make(_):
        for _ in range(1000):
            alive.add(sample := Sample())
            yield sample

    loader = in_lists(Shards(range(4), make), Buckets(8), lambda _: 1, window=200)
    assert 200 <= max(len(alive) for _ in loader) <= 460


def test_ranks_without_a_group_share_out_the_shards():
    for sizes in [(9, 0, 30, 4, 7, 2), (25, 6), (40,)]:
        opened = Counter()

        def counting(shard, opened=opened):
            opened[shard] += 1
            return read(shard)

        source = shards(*sizes, read=counting)
        ranks = [stream(source, num_replicas=3, rank=rank, tail="uneven") for rank in range(3)]
        assert tokens(flat(ranks)) == all_tokens(source)
        assert opened.total() == {6: 6, 2: 4, 1: 3}[len(sizes)]


def test_a_presharded_source_is_not_split_again():
    loader = stream(shards(9, 9), num_replicas=2, rank=1, tail="uneven", presharded=True)
    assert tokens(loader) == all_tokens(shards(9, 9))


def test_ranks_without_a_group_serve_like_costs_together():
    ranks = [stream(mix(), "buckets", window=300, num_replicas=2, rank=rank) for rank in (0, 1)]
    costs = [[max(len(each["ids"]) for each in b) for b in islice(rank, 300)] for rank in ranks]
    assert np.corrcoef(costs)[0, 1] > 0.9


def test_ranks_order_their_batches_by_the_policys_cost():
    # The second field is noise that would decide the order, if the cost did not leave it out.
    data = np.random.RandomState(0).randint(1, [30, 3000], (600, 2)).tolist()
    policy = Buckets(1, cost=lambda n: n[:, 0])
    options = {"num_replicas": 2, "tail": "uneven"}
    ranks = [flat(in_lists(data, policy, tuple, rank=rank, **options)) for rank in (0, 1)]
    assert np.corrcoef(np.array(ranks)[..., 0])[0, 1] > 0.95


def test_replace_gives_the_same_loader_on_other_ranks():
    loader = stream(shards(20, 20), tail="uneven", collate_fn=tuple)
    loader.set_epoch(3)
    direct = stream(shards(20, 20), tail="uneven", collate_fn=tuple, num_replicas=2, rank=1)
    direct.set_epoch(3)
    assert list(loader.replace(num_replicas=2, rank=1)) == list(direct)
    assert loader.arguments["collate_fn"] is tuple
    assert (loader.endless, stream(mix()).endless) == (False, True)


@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_without_grid_size_the_default_window_is_the_same_on_any_ranks(ranks):
    loader = in_lists([[1]], Buckets(2), num_replicas=ranks, rank=0, tail="uneven")
    assert json.loads(loader.state_dict()["settings"])["window"] == 10_000


@pytest.mark.parametrize("lanes", [2, 8])
def test_a_state_keeps_its_window_in_any_lanes(lanes):
    first, second = (
        stream(shards(99), window=7, grid_size=2),
        stream(shards(99), window=None, grid_size=lanes),
    )
    first.skip(2)
    second.load_state_dict(first.state_dict())
    assert json.loads(second.state_dict()["settings"])["window"] == 7


@pytest.mark.parametrize("row", [np.array, torch.tensor, list])
@pytest.mark.parametrize("as_source", [list, lambda rows: Shards([rows], iter)])
def test_a_row_from_length_is_a_sequence_unless_it_may_be_fields(row, as_source):
    def batches(rows):
        loader = Loader(as_source(rows), Budget(6), row, collate_fn=list)
        return sorted(map(len, loader))

    assert batches([[9] * 6, [9] * 2, [9] * 3]) == [1, 2]
    for rows in ([[3, 1], [5, 2]], [[3], [5]]):
        with pytest.raises(ValueError, match="one sequence or several fields"):
            batches(rows)


def test_a_row_that_may_be_fields_is_refused_after_an_epoch_as_tuples_too():
    first, second = (in_lists([[3, 1], [5, 2]], Buckets(2), row) for row in (tuple, np.array))
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="one sequence or several fields"):
        list(second)
