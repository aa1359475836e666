from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omniloader import ChunkedDataset, PackingBatchSampler, Packs, StreamLoader
from tests.helpers import flat


def documents(lengths):
    return [
        {"ids": list(range(100 * i, 100 * i + n)), "position_ids": list(range(n)), "index": i}
        for i, n in enumerate(lengths)
    ]


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 9), st.integers(0, 8))
def test_pieces_are_those_of_a_sliding_window(lengths, most, overlap):
    overlap %= most
    expected = []
    for i, n in enumerate(lengths):
        start = 0
        while start + most < n:
            expected.append((i, start, most))
            start += most - overlap
        expected.append((i, start, n - start))
    pieces = ChunkedDataset(documents(lengths), lengths, most, overlap=overlap)
    assert [(*pieces.locate(k), pieces.lengths[k]) for k in range(len(pieces))] == expected
    for piece, (i, start, n) in zip(pieces, expected, strict=True):
        first = 100 * i + start
        assert piece == {"ids": [*range(first, first + n)], "position_ids": [*range(n)], "index": i}


@pytest.mark.filterwarnings("ignore:oversize='truncate' has left out")
@pytest.mark.parametrize("oversize", ["split", "truncate"])
def test_a_stream_cuts_the_same_pieces(oversize):
    lengths = [7, 4, 0, 13, 8]
    pieces = ChunkedDataset(documents(lengths), lengths, 4, truncate=oversize == "truncate")
    streamed = flat(StreamLoader(documents(lengths), Packs(4, oversize=oversize), "ids"))
    assert sorted(streamed, key=lambda piece: (piece["index"], piece["ids"])) == list(pieces)


def test_packing_the_pieces_loses_no_token():
    lengths = [50, 3, 17, 9]
    data = documents(lengths)
    pieces = ChunkedDataset(data, lengths, 8)
    packs = PackingBatchSampler(range(len(pieces)), pieces.lengths, 8)
    assert sorted(flat(pieces[i]["ids"] for i in flat(packs))) == flat(each["ids"] for each in data)


def test_only_values_of_the_samples_length_are_cut():
    sample = {
        "ids": torch.arange(5),
        "features": np.arange(10).reshape(5, 2),
        "nested": {"tags": tuple("abcde")},
        "spectrum": np.zeros((3, 5)),
        "name": "doc-5",
        "weight": torch.tensor(0.5),
    }
    piece = ChunkedDataset([sample], [5], 3)[-1]
    assert piece["ids"].tolist() == [3, 4]
    assert piece["features"].tolist() == [[6, 7], [8, 9]]
    assert piece["nested"] == {"tags": ("d", "e")}
    assert all(piece[key] is sample[key] for key in ("spectrum", "name", "weight"))
    assert piece["ids"].untyped_storage().nbytes() == 16


def test_samples_need_not_be_dicts():
    Pair = namedtuple("Pair", "tokens label")
    data = [Pair([1, 2, 3], 7), ([1, 2, 3], 7), [1, 2, 3], "abc", {"text": b"abc"}]
    lasts = list(ChunkedDataset(data, [3] * 5, 2))[1::2]
    assert lasts == [Pair([3], 7), ([3], 7), [3], "c", {"text": b"c"}]
    assert lasts[0].label == 7


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("positions", "expected"),
    [([2, 3, 4, 5, 6, 7, 8, 9], [2, 3, 4, 5]), ([0, 1, 2, 3, 4, 5, 0, 1], [0, 1, 0, 1])],
)
def test_positions_start_again_from_the_samples_first(kind, positions, expected):
    sample = {"position_ids": kind(positions)}
    piece = ChunkedDataset([sample], [8], 4)[1]["position_ids"]
    assert type(piece) is type(sample["position_ids"])
    assert list(piece) == expected
    assert list(sample["position_ids"]) == positions


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([5], {}, "1 lengths for 2 samples"),
        ([5, 1.5], {}, "whole number"),
        ([[5, 1], [2, 1]], {}, "whole number"),
        ([5, 2], {"overlap": 3}, "below max_length=3"),
        ([5, 2], {"overlap": 1, "truncate": True}, "no effect"),
    ],
)
def test_bad_arguments_are_refused(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        ChunkedDataset(documents([5, 2]), lengths, 3, **options)


def test_a_stale_length_is_an_error():
    with pytest.raises(ValueError, match=r"index 1.*length, 6.*measure"):
        ChunkedDataset(documents([2, 5]), [2, 6], 3)[1]


AUDIO = np.zeros(9, np.float32)


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ({"audio": {"array": AUDIO}, "text": "Hi"}, "'text'"),
        ({"audio": AUDIO.astype(np.int16), "Transcription": b"Hi"}, "'Transcription'"),
        ({"input_values": AUDIO.tolist(), "tokens": [5, 6]}, "'tokens'"),
        ((torch.zeros(9, 80), "Go on"), "1"),
        ({"audio": AUDIO, "words": "Go on"}, "'words'"),
        ({"input_ids": [4] * 9, "labels": torch.tensor([5, 6])}, "'labels'"),
    ],
)
def test_a_transcript_or_a_target_is_not_copied_into_each_piece(sample, name):
    with pytest.raises(ValueError, match=f"index 0, {name} is about the whole sample"):
        list(ChunkedDataset([sample], [9], 4))


@pytest.mark.parametrize(
    "sample",
    [
        {"audio": AUDIO, "path": "my clips/a.wav", "label": "dog bark", "labels": [0, 1, 1]},
        {"input_ids": [4] * 9, "weights": AUDIO, "text": "Go on", "span": [2, 5]},
    ],
)
def test_names_classes_and_the_text_of_tokens_go_into_each_piece(sample):
    last = ChunkedDataset([sample], [9], 4)[-1]
    assert all(last[key] is value for key, value in sample.items() if len(value) != 9)
