import numpy as np
import pytest
import torch

from omniloader import sequence_lengths

ROWS = [{"x": [0] * (i % 7), "seconds": i / 4} for i in range(200)]
EXPECTED = [i % 7 for i in range(200)]


def test_every_kind_of_key():
    state = torch.get_rng_state()
    assert (
        sequence_lengths(ROWS, "x").tolist()
        == sequence_lengths(ROWS, "x", num_workers=2).tolist()
        == EXPECTED
    )
    assert sequence_lengths(ROWS, lambda row: len(row["x"])).tolist() == EXPECTED
    assert sequence_lengths(ROWS, "seconds")[3] == 0.75
    assert sequence_lengths(ROWS, lambda row: (row["x"], row["seconds"]))[3].tolist() == [3, 0.75]
    assert sequence_lengths([(torch.ones(4, 2), 1)], 0).tolist() == [4]
    assert sequence_lengths([np.ones((5, 2)), (1, 2)]).tolist() == [5, 2]
    assert sequence_lengths([]).tolist() == []
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("dataset", "key", "error", "message"),
    [
        (ROWS, "z", ValueError, "sample 0 has no key 'z'"),
        (ROWS, None, TypeError, "choose one with key="),
        ([([1, 2, 3], 0)], None, TypeError, "is a tuple"),
        ([([1, 2, 3], 0)], 2, ValueError, "without position 2"),
        ([{"x": [1]}, {"x": None}], "x", TypeError, "sample 1 gives None"),
        ([1.0, float("nan")], None, ValueError, r"lengths\[1\] is nan"),
    ],
)
def test_lengths_are_never_silently_wrong(dataset, key, error, message):
    with pytest.raises(error, match=message):
        sequence_lengths(dataset, key)


def test_a_cache_is_a_plain_npy_that_saves_reading(tmp_path):
    cache, reads = tmp_path / "new" / "lengths.npy", []
    sequence_lengths(ROWS, "x", cache=cache)
    assert (list(cache.parent.iterdir()), np.load(cache).tolist()) == ([cache], EXPECTED)
    cached = sequence_lengths(ROWS, lambda row: reads.append(row) or row["x"], cache=cache)
    assert cached.tolist() == EXPECTED
    assert 0 < len(reads) <= 16


def test_a_stale_or_broken_cache_is_refused(tmp_path):
    cache = tmp_path / "lengths.npy"
    sequence_lengths(ROWS, "x", cache=cache)
    with pytest.raises(ValueError, match="200 lengths for 199 samples"):
        sequence_lengths(ROWS[1:], "x", cache=cache)
    with pytest.raises(ValueError, match="for sample 0, not 3"):
        sequence_lengths(ROWS[::-1], "x", cache=cache)
    cache.write_bytes(cache.read_bytes()[:-9])
    with pytest.raises(ValueError, match="delete it"):
        sequence_lengths(ROWS, "x", cache=cache)
