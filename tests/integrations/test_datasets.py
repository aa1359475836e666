import pytest
from datasets import Dataset, Features, LargeList, Sequence, Value, concatenate_datasets

from omniloader import ChunkedDataset, LengthBucketBatchSampler, sequence_lengths
from tests.helpers import some_lengths

ROWS = Dataset.from_list(
    [{"ids": [1] * n, "n": n, "text": "x" * n} for n in some_lengths(300).tolist()]
)
VIEWS = {
    "as stored": lambda d: d,
    "slice": lambda d: d.select(range(20, 90)),
    "select": lambda d: d.select([5, 1, 1, 200]),
    "shuffle": lambda d: d.shuffle(seed=0),
    "filter": lambda d: d.shuffle(seed=0).filter(lambda row: row["n"] % 2),
    "nothing": lambda d: d.filter(lambda row: False),
    "chunks": lambda d: concatenate_datasets([d.select(range(9)), d.shuffle(seed=1)]),
    "torch": lambda d: d.shuffle(seed=0).with_format("torch"),
    "large": lambda d: d.cast_column("ids", LargeList(Value("int8"))),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_lengths_equal_a_row_loop_without_decoding_a_row(view, monkeypatch):
    dataset = view(ROWS)
    expected = [len(row["ids"]) for row in dataset]
    assert sequence_lengths(dataset, "text").tolist() == expected
    column = dataset["n"]
    monkeypatch.setattr(dataset, "_getitem", None)  # any row access now fails
    assert (
        sequence_lengths(dataset, "ids").tolist()
        == sequence_lengths(dataset, "n").tolist()
        == expected
    )
    assert LengthBucketBatchSampler(range(len(expected)), column, 4).lengths.tolist() == expected


def test_fixed_size_lists_and_transforms():
    fixed = Dataset.from_dict({"ids": [[1, 2]] * 3}, Features({"ids": Sequence(Value("int8"), 2)}))
    assert sequence_lengths(fixed, "ids").tolist() == [2, 2, 2]
    doubled = fixed.with_transform(lambda rows: {"ids": [ids * 2 for ids in rows["ids"]]})
    assert sequence_lengths(doubled, "ids").tolist() == [4, 4, 4]


def test_missing_values_and_columns_are_errors():
    holed = Dataset.from_dict({"ids": [[1], None, [2, 3]]})
    with pytest.raises(TypeError, match="sample 1: got None"):
        sequence_lengths(holed, "ids")
    assert sequence_lengths(holed.select([2, 0]), "ids").tolist() == [2, 1]
    with pytest.raises(ValueError, match="no key 'idz'"):
        sequence_lengths(holed, "idz")
    with pytest.raises(ValueError, match="sequence_lengths"):
        LengthBucketBatchSampler(range(3), ROWS["ids"], 4)


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_a_float_column_accepts_its_own_cache_and_no_other(tmp_path, form):
    seconds = [n / 10 for n in range(1, 101)]
    dataset, cache = Dataset.from_dict({"s": seconds}).with_format(form), tmp_path / "c.npy"
    for key in ("s", "s", lambda row: row["s"]):
        assert sequence_lengths(dataset, key, cache=cache).tolist() == seconds
    edited = Dataset.from_dict({"s": [0.1, 0.25, *seconds[2:]]}).with_format(form)
    with pytest.raises(ValueError, match=r"0\.2 for sample 1, not 0\.25"):
        sequence_lengths(edited, "s", cache=cache)


def test_axes_of_stored_columns():
    dataset = Dataset.from_dict({"wave": [[[0.5] * 3], [[0.5]]], "ids": [[1], [2, 3]]})
    assert sequence_lengths(dataset, "wave", axis=-1).tolist() == [3, 1]
    with pytest.warns(UserWarning, match="axis=-1"):
        sequence_lengths(dataset, "wave")
    dataset._getitem = None  # any row access now fails
    assert sequence_lengths(dataset, "ids", axis=-1).tolist() == [1, 2]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_piece_is_cut_without_decoding_its_whole_row(view, monkeypatch):
    spans = [range(i // 2, i // 2 + 5 + i % 4) for i in range(201)]
    columns = {
        "ids": list(map(list, spans)),
        "position_ids": [[*range(2, 2 + len(s))] for s in spans],
    }
    dataset = view(Dataset.from_dict(columns | {"n": range(201), "text": ["abcde"] * 201}))
    lengths = sequence_lengths(dataset, "ids")
    expected = list(ChunkedDataset(list(dataset), lengths, 4))
    monkeypatch.setattr(dataset, "_getitem", None)  # any row access now fails
    assert repr(list(ChunkedDataset(dataset, lengths, 4))) == repr(expected)
