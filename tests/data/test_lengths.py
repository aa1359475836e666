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
        (ROWS, "z", ValueError, "sample 0: .* no key 'z'"),
        (ROWS, None, TypeError, "choose the key"),
        ([([1, 2, 3], 0)], None, TypeError, "is a tuple"),
        ([([1, 2, 3], 0)], 2, ValueError, "no key 2"),
        ([{"x": [1]}, {"x": None}], "x", TypeError, "sample 1: got None"),
        (ROWS, lambda row: [row["x"], row["x"]], ValueError, "return a tuple for fields"),
        (ROWS, lambda row: [len(row["x"]), 600], ValueError, "return a tuple for fields"),
        ({"x": [[1], [2]], "y": [3]}, "x", ValueError, "columns of one size"),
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
    assert 0 < len(reads) <= 32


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


WAVES = [np.ones((1, n)) for n in (5, 9, 7)]


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, np.ndarray.tolist, list])
def test_any_axis(form):
    waves = [form(wave) for wave in WAVES]
    for axis in (1, -1):
        assert sequence_lengths(waves, axis=axis).tolist() == [5, 9, 7]
    assert sequence_lengths(waves, lambda wave: (wave, [1], 2), axis=-1)[0].tolist() == [5, 1, 2]
    with pytest.raises(ValueError, match=r"shape \(1, 5\), which has no axis 2"):
        sequence_lengths(waves, axis=2)


def test_a_ragged_list_counts_as_its_longest_item_and_a_number_has_no_axis():
    assert sequence_lengths([[[1], [2, 3]], []], axis=1).tolist() == [2, 0]
    with pytest.raises(ValueError, match="axis=-1 has no effect"):
        sequence_lengths(ROWS, "seconds", axis=-1)


def test_measuring_the_wrong_axis_warns(tmp_path):
    for _ in ("measured", "cached"):
        with pytest.warns(UserWarning, match=r"\(1, 5\) and \(1, 9\).*axis=-1") as caught:
            assert sequence_lengths(WAVES, cache=tmp_path / "c.npy").tolist() == [1, 1, 1]
        assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="axis=-1"):
        sequence_lengths(WAVES, lambda wave: (wave.size, wave.tolist()))
    with pytest.warns(UserWarning, match="pass axis=0"):
        sequence_lengths([wave.T for wave in WAVES], axis=-1)
    assert sequence_lengths([np.ones((1, 5))] * 3).tolist() == [1, 1, 1]
    assert sequence_lengths(WAVES, len).tolist() == [1, 1, 1]


@pytest.mark.parametrize("fields", [lambda n: n, lambda n: (n % 2, n)])
def test_a_cache_is_refused_once_the_truncation_changes(tmp_path, fields):
    for seed in range(40):
        lengths = np.random.RandomState(seed).lognormal(5, 0.7, 500).astype(int).tolist()
        cache = tmp_path / f"{seed}.npy"
        sequence_lengths(lengths, lambda n: fields(n if n < 512 else 512 + n % 2), cache=cache)
        with pytest.raises(ValueError, match="delete it"):
            sequence_lengths(lengths, lambda n: fields(min(n, 2048)), cache=cache)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float64])
def test_a_released_cache_opens(tmp_path, dtype):
    np.save(tmp_path / "c.npy", np.array(EXPECTED, dtype))
    assert sequence_lengths(ROWS, "x", cache=tmp_path / "c.npy").tolist() == EXPECTED


def test_an_unwritable_cache_fails_before_the_scan(tmp_path):
    (tmp_path / "file").touch()
    reads = []
    with pytest.raises(OSError, match="cannot write the cache"):
        sequence_lengths(ROWS, lambda row: reads.append(row) or 1, cache=tmp_path / "file" / "c")
    assert not reads


def test_columns_are_read_by_row_and_a_none_sample_has_no_length(tmp_path):
    columns = {"input_ids": [[1] * n for n in (3, 1, 4, 1, 5)], "other": range(5)}
    assert sequence_lengths(columns, "input_ids").tolist() == [3, 1, 4, 1, 5]
    for _ in range(2):  # the second time from the cache
        lengths = sequence_lengths([[1], None], lambda x: (x, x * 2), cache=tmp_path / "a.npy")
        assert lengths.tolist() == [[1, 2], [0, 0]]
