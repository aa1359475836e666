"""Bad input is refused early, in words that name the cause."""

import numpy as np
import pytest

from omniloader import Buckets, Budget, Mix, Packs, Shards, StreamLoader, TieredLength
from tests.streaming.common import in_lists, mix, read, shards, stream


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shards({"a", "b"}, read), "a list in a fixed order"),
        (lambda: Shards([], read), "matched no file"),
        (lambda: Shards(["a"], "jsonl"), "read must be a function"),
        (lambda: shards(3, interleave=0), "interleave must be at least 1"),
        (lambda: Mix([], []), "sources is empty"),
        (lambda: Mix([mix()], [1]), "cannot hold a Mix"),
        (lambda: mix([1]), "an entry for each of the 2 sources"),
        (lambda: mix({"a": 1, "c": 1}), r"names \['a', 'c'\]"),
        (lambda: mix([1, -1]), "not negative"),
        (lambda: mix([1, float("nan")]), "must be finite"),
        (lambda: mix(lambda _: [0, 0]), "not all 0"),
        (lambda: mix(by="seconds"), "by must be one of"),
        (lambda: mix(total_tokens=0), "total_tokens must be"),
        (lambda: stream(shards(3), grid_size=3, num_replicas=2, rank=0), "multiple of the number"),
        (lambda: stream(shards(3), same_group=True), "needs group_by"),
        (lambda: stream(shards(3), same_group=True, group_by=0, tail="uneven"), "ranks in step"),
        (lambda: stream(read((0, 3))), "one-shot iterator"),
        (lambda: stream("data.jsonl"), "source must be Shards"),
        (lambda: Mix([{"train": [1]}], [1]), "source must be Shards"),
        (lambda: stream(shards(3), 32), "policy must be a Policy"),
        (lambda: stream(shards(3), Buckets(13)), "window=12 cannot fill a batch of 13"),
        (lambda: stream(shards(3), tail="pad"), "tail must be one of"),
        (lambda: stream(mix(), tail="drop"), "would have no effect"),
        (lambda: stream(shards(3), load="audio"), "load must be a function"),
        (lambda: stream(shards(3), group_by=["a"]), "group_by must be a key or a function"),
        (lambda: stream(shards(3), together="id"), "together cannot be used on a stream"),
        (lambda: stream(shards(3), step_size=4), "set the size of a step with grid_size"),
        (lambda: StreamLoader(shards(3), Budget(9), batch_size=4), "either a policy"),
        (lambda: StreamLoader(shards(3), Budget(9), pad_id=0), "pad_id cannot be used"),
        (lambda: stream(shards(3), in_order=False), "would break resuming"),
        (lambda: stream(shards(3), num_readers=-1), "num_readers must be at least 0"),
        (lambda: stream(shards(3), num_replicas=2, rank=2), "rank must be below"),
        (lambda: stream(shards(3), group="dp"), "group must be a process group"),
        (lambda: stream(shards(3), Packs(0.5, oversize="split")), "not even one token fits"),
        (lambda: len(stream(shards(3))), "has no len"),
    ],
)
def test_an_argument_is_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (stream([{"text": "a"}]), r"no key 'ids'; its keys are \['text'\]"),
        (
            stream(["a.jsonl"]),
            r"the whole Iterable.*'a.jsonl', which has no key 'ids'.*Shards\(paths",
        ),
        (in_lists([{"ids": [1]}], Budget(9), len), "would count each sample's keys"),
        (stream([{"ids": 1}, {"ids": object()}]), "position 1 .* which is not a sequence"),
        (stream([{"ids": float("nan")}]), "finite and not negative"),
        (stream([{"ids": 3}, {"ids": 41}]), "position 1 .* has length 41, which does not fit"),
        (stream([{"ids": 9}], "split"), "no sequence of its length"),
        (stream([{"ids": 9.5}], "split"), "cannot be cut"),
        (stream([{"ids": 9}], Budget(40, regime=TieredLength([8]))), "beyond the last tier"),
        (in_lists([[1, 2], [1, 2, 3]], Buckets(2), tuple), "as many numbers for every sample"),
        (in_lists([[1, 2], [3, 4]], Buckets(2), list), "one sequence or several fields"),
        (in_lists([[1, 2], [3, 4]], Buckets(2), np.array), "one sequence or several fields"),
        (in_lists([[1, 2]], Budget(9, oversize="split"), tuple), "not one whole number"),
        (in_lists([(1, 2)], Budget(9), tuple), "one limit for each of the 2 fields"),
        (stream(shards(9), Buckets(2, cost=lambda n: 1 / n)), "must never fall"),
        (stream([{"ids": 1, "k": float("nan")}], group_by="k"), "position 0 .* the key is NaN"),
        (stream([{"ids": 1}], group_by=lambda _: (1, np.float32("nan"))), "the key is NaN"),
        (in_lists([{"a": [1], "b": [2]}], Budget(9)), r"sequences \['a', 'b'\]; say what"),
        (
            stream(Mix([shards(900)], [1]), group_by="id", same_group=True, grid_size=2),
            "no group_by key has a batch for each of the 2 lanes",
        ),
        (stream(shards(0, 0)), "epoch 0 has no batches"),
        (stream(shards(9), num_replicas=2, rank=0), "there is no process group"),
    ],
)
def test_bad_data_is_refused_at_the_first_batch(loader, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        next(iter(loader))
