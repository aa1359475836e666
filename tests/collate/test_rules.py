import inspect
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from omniloader import (
    Concat,
    DatasetSchema,
    DynamicCollator,
    FixedLength,
    Keep,
    NativeLength,
    PackedCollator,
    Pad,
    Padded,
    Stack,
    TensorSpec,
)

FORMS = [
    lambda value: value,
    lambda value: value.bfloat16(),
    lambda value: value.float().requires_grad_(),
    lambda value: value.numpy().astype(np.int16),
    lambda value: value.tolist(),
    list,
]
sides = st.sampled_from(["left", "right"])
regimes = st.sampled_from([NativeLength(), NativeLength(3), FixedLength(2)])


def collate(samples, rules=None, **options):
    return pickle.loads(pickle.dumps(DynamicCollator(rules=rules, **options)))(samples)


def padded_list(items, width, blank, side):
    padding = [blank] * (width - len(items))
    return padding + items[:width] if side == "left" else items[:width] + padding


@given(st.data(), st.integers(1, 3), st.sampled_from(FORMS), sides, regimes)
def test_any_axes_equal_numpys_pad(data, rank, form, side, regime):
    axes = data.draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    named = tuple(axis - rank * data.draw(st.booleans()) for axis in axes)
    sizes = [st.integers(1, 4) if axis in axes else st.just(2) for axis in range(rank)]
    shapes = np.array(data.draw(st.lists(st.tuples(*sizes), min_size=1, max_size=4)))
    values = [torch.arange(shape.prod()).view(*shape) for shape in shapes]
    rule = Pad(named, value=-7, side=side, regime=regime)
    batch = collate([{"x": form(value)} for value in values], {"x": rule}, lengths=True)

    widths = [regime.padded_length(n) if a in axes else n for a, n in enumerate(shapes.max(0))]
    for i, value in enumerate(values):
        kept = value.numpy()[tuple(map(slice, widths))]
        gaps = [(n, 0) if side == "left" else (0, n) for n in np.subtract(widths, kept.shape)]
        expected = np.pad(kept, gaps, constant_values=-7)
        assert batch["x"][i].tolist() == expected.tolist()
        others = tuple(set(range(rank)) - set(axes))
        assert batch["x_mask"][i].tolist() == (expected != -7).any(others).tolist()
        assert batch["x_lengths"][i].view(-1).tolist() == [kept.shape[a] for a in sorted(axes)]


@given(
    st.lists(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=3), min_size=1, max_size=4),
    st.sampled_from([list, torch.tensor, np.array]),
    sides,
    regimes,
)
def test_a_ragged_list_equals_padding_by_hand(negatives, form, side, regime):
    samples = [{"x": [form(row) for row in rows]} for rows in negatives]
    rules = {"x": Pad((0, 1), value=-1, side=side, regime=(NativeLength(), regime))}
    batch = collate(samples, rules)
    count = max(map(len, negatives))
    width = regime.padded_length(max((len(row) for rows in negatives for row in rows), default=0))
    assert batch["x"].tolist() == [
        padded_list([padded_list(row, width, -1, side) for row in rows], count, [-1] * width, side)
        for rows in negatives
    ]
    assert batch["x_mask"].equal(batch["x"] != -1)
    assert batch["x"].dtype == torch.int64 or not any(map(any, negatives))


def test_images_of_different_sizes():
    images = [torch.ones(3, 4, 6), torch.ones(3, 5, 2)]
    batch = collate([{"x": image} for image in images], {"x": Pad((1, 2))})
    assert (batch["x"].shape, batch["x_mask"].shape) == ((2, 3, 5, 6), (2, 5, 6))
    several = collate([{"x": images}, {"x": []}], {"x": Pad((0, -2, -1))})
    assert several["x"].shape == (2, 2, 3, 5, 6)
    assert several["x_mask"].sum((2, 3)).tolist() == [[24, 10], [0, 0]]


def test_supplied_masks_cover_the_padded_axes():
    samples = [
        {"x": [[1, 2, 3], [4]], "x_mask": [[1, 1, 0], [0]]},
        {"x": [[5]], "x_mask": None},
    ]
    batch = collate(samples, {"x": Pad((0, 1))}, lengths=True)
    assert batch["x_mask"].tolist() == [[[1, 1, 0], [0, 0, 0]], [[1, 0, 0], [0, 0, 0]]]
    assert batch["x_lengths"].tolist() == [[1, 2], [1, 1]]
    audio = collate([{"x": torch.ones(80, 3), "x_mask": [1, 1, 0]}], {"x": Pad(-1)}, lengths=True)
    assert (audio["x_mask"].tolist(), audio["x_lengths"].tolist()) == ([[1, 1, 0]], [2])


def test_each_key_has_its_own_side():
    samples = [
        {"input_ids": [1, 2], "attention_mask": [1, 1], "completion": [3]},
        {"input_ids": [4], "attention_mask": [1], "completion": [5, 6]},
    ]
    batch = collate(samples, {"input_ids": Pad(side="left", value=9)})
    assert batch["input_ids"].tolist() == [[1, 2], [9, 4]]
    assert batch["attention_mask"].tolist() == [[1, 1], [0, 1]]
    assert batch["completion"].tolist() == [[3, 0], [5, 6]]


@pytest.mark.parametrize("key", ["labels", "shift_labels", "completion_mask"])
def test_labels_stay_beside_their_tokens(key):
    samples = [{"input_ids": [1] * n, key: [1] * n} for n in (1, 2)]
    left = {"input_ids": Pad(side="left")}
    assert (collate(samples, left)[key][0] == 1).tolist() == [False, True]
    assert collate(samples, left | {key: Pad(side="left", value=0)})[key][0].tolist() == [0, 1]
    assert collate(samples, left | {key: Pad(value=0)})[key][0].tolist() == [1, 0]
    translations = [{"input_ids": [1] * n, key: [1] * (3 - n)} for n in (1, 2)]
    assert collate(translations, left)[key][1, 0] == 1


def test_stack_is_never_rounded():
    sample = {"ids": [1], "weights": [0.2, 0.3, 0.5], "image": torch.ones(3, 2, 2)}
    batch = collate([sample] * 2, {"weights": Stack(), "image": Stack()}, regime=NativeLength(8))
    shapes = {key: tuple(value.shape[1:]) for key, value in batch.items()}
    assert shapes == {"ids": (8,), "ids_mask": (8,), "weights": (3,), "image": (3, 2, 2)}


@pytest.mark.parametrize("nothing", [{}, {"x": None}, {"x": []}, {"x": torch.tensor([])}])
def test_concat_skips_what_is_absent(nothing):
    first, last = torch.arange(8).view(4, 2), torch.arange(12).view(6, 2)
    joined = collate([{"x": first}, nothing, {"x": last.tolist()}], {"x": Concat()})["x"]
    torch.testing.assert_close(joined, torch.cat([first, last]))
    assert collate([{"x": first.T}, nothing, {"x": last.T}], {"x": Concat(-1)})["x"].equal(joined.T)
    assert collate([nothing], {"x": Concat()}) == dict.fromkeys(nothing)


def test_keep_lists_the_values_themselves():
    box = torch.ones(2)
    assert collate([{"x": box}, {}], {"x": Keep()})["x"][0] is box
    assert collate([{}, {}], {"x": Keep()}) == {"x": [None, None]}


def test_nested_samples_keep_their_nesting():
    samples = [
        {"query": {"ids": [1], "n": 1}, "answer": {"ids": [2, 3, 4]}, "meta": {"ids": [0]}},
        {"query": {"ids": [5, 6], "n": 2}, "answer": {"ids": [7]}, "meta": {"ids": []}},
    ]
    rules = {"query": {}, "answer": {"ids": Pad(value=8)}}
    batch = collate(samples, rules, masks={"ids": "mask"}, pad_values={"ids": 9})
    assert {key: value.tolist() for key, value in batch["query"].items()} == {
        "ids": [[1, 9], [5, 6]],
        "mask": [[1, 0], [1, 1]],
        "n": [1, 2],
    }
    assert batch["answer"]["ids"].tolist() == [[2, 3, 4], [7, 8, 8]]
    assert batch["meta"] == [{"ids": [0]}, {"ids": []}]


def test_tuples_and_named_tuples():
    clips = [(torch.ones(1, 3), 16_000, "a", [4]), (torch.ones(1, 2), 8_000, "b", [5, 6])]
    audio, rates, texts, tokens = batch = collate(clips, {0: Pad(-1)})
    assert (type(batch), type(audio), type(tokens)) == (tuple, Padded, Padded)
    assert (audio.values.tolist(), audio.lengths.tolist()) == ([[[1, 1, 1]], [[1, 1, 0]]], [3, 2])
    assert (rates.tolist(), texts) == ([16_000, 8_000], ["a", "b"])
    assert tokens.mask.tolist() == [[1, 0], [1, 1]]
    clip = namedtuple("Clip", "audio rate text labels")
    for name in (0, -4, "audio"):
        named = collate([clip(*each) for each in clips], {name: Pad(-1)})
        assert named.audio.values.equal(audio.values)
        assert named.labels.values.tolist() == [[4, -100], [5, 6]]
    inner = collate([({"pair": ([1], 2)},), ({"pair": ([3, 4], 5)},)], {0: {"pair": {}}})
    assert inner[0]["pair"][0].lengths.tolist() == [1, 2]


def test_rules_and_a_schema_work_together():
    schema = DatasetSchema([TensorSpec("x", time_dim=4, dtype="float16", placeholder=-1)])
    batch = collate([{"x": [[1, 2]]}], {"x": Pad(-1)}, schema=schema, regime=FixedLength())
    torch.testing.assert_close(batch["x"], torch.tensor([[[1, 2, -1, -1]]], dtype=torch.float16))


def test_gradients_pass_through_any_axis():
    value = torch.ones(2, 1, requires_grad=True)
    collate([{"x": value}, {"x": torch.ones(2, 3)}], {"x": Pad(1)})["x"].sum().backward()
    assert value.grad.tolist() == [[1], [1]]


def test_a_worker_builds_large_batches_in_shared_memory():
    samples = [
        {
            "input_ids": torch.arange(n),
            "audio": torch.rand(2, n).bfloat16(),
            "image": torch.rand(3, 99, 99),
            "patches": torch.rand(n, 2),
            "y": torch.tensor(n),
        }
        for n in (9000, 9900)
    ]
    rules = {"audio": Pad(-1), "image": Stack(), "patches": Concat()}
    collators = DynamicCollator(rules=rules), PackedCollator(rules=rules)

    def in_worker(samples):
        batches = [each(samples) for each in collators]
        return batches, [[key for key in samples[0] if each[key].is_shared()] for each in batches]

    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    ((batches, shared),) = DataLoader(samples, 2, collate_fn=in_worker, **options)
    expected, shared_here = in_worker(samples)
    torch.testing.assert_close(batches, expected)
    assert (shared, shared_here) == ([["input_ids", *rules]] * 2, [[], []])


@pytest.mark.parametrize("kind", [DynamicCollator, PackedCollator])
def test_every_argument_is_an_attribute(kind):
    assert inspect.signature(kind).parameters.keys() <= vars(kind()).keys()


def xs(*values):
    return [{"x": torch.ones(value) if type(value) is tuple else value} for value in values]


@pytest.mark.parametrize(
    ("samples", "rules", "message"),
    [
        (xs((1, 3), (1, 4)), None, r"rules=\{'x': Pad\(axis=-1\)\}"),
        (xs((3, 4, 6), (3, 5, 2)), None, r"Pad\(axis=\(1, 2\)\)"),
        (xs((4, 4, 2), (5, 5, 2)), {"x": Pad(1)}, r"Pad\(axis=\(0, 1\)\)"),
        (xs((2,), (3,)), {"x": Stack()}, r"\(3,\) in sample 1.*Pad\(axis=0\)"),
        (xs((2, 3), (2, 4)), {"x": Concat()}, r"\(2, 4\) in sample 1"),
        (xs((2, 3), (2,)), {"x": Pad(-1)}, "same number of axes"),
        (xs((2, 3)), {"x": Pad(2)}, "has no axis 2"),
        (xs((2, 3)), {"x": Pad((1, -1))}, "twice"),
        (xs(1), {"x": Concat()}, "is a scalar"),
        (xs("a"), {"x": Pad(-1)}, "must be numbers"),
        (xs([[1], [2, 3]]), None, r"ragged list.*Pad\(axis=\(0, 1\)\)"),
        (xs([[1], [2, 3]]), {"x": Pad(1)}, r"ragged list.*Pad\(axis=\(0, 1\)\)"),
        (xs([[1], [[2]]]), {"x": Pad((0, 1))}, "different numbers of axes"),
        (xs([1]), {"z": Pad()}, "lacks the key 'z'"),
        (xs([1], None), {"x": Pad(-1)}, "sample 1 lacks"),
        (xs({"y": [1]}), {"x": {"z": Pad()}}, "under 'x'.*lacks the key 'z'"),
        (xs({"y": [1]}, None), {"x": {}}, "under 'x'.*sample 1 lacks the key 'y'"),
        ([{"x": [[1], [2, 3]], "x_mask": [[1, 1], [1]]}], {"x": Pad((0, 1))}, "one flag"),
        ([{"x": [[1, 2]], "x_mask": [[1, 1]]}], {"x": Pad(-1)}, "one flag"),
        ([([1],)], {3: Concat()}, "lacks the key 3"),
        ([([1], 2), ([1],)], None, "sample 1 has 1 items"),
    ],
)
def test_what_cannot_be_collated_is_named_with_a_remedy(samples, rules, message):
    with pytest.raises(ValueError, match=message):
        collate(samples, rules)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pad(()), "one or more"),
        (lambda: Pad([0, 1]), "must be an integer"),
        (lambda: Pad(side="top"), "side"),
        (lambda: Pad(value="0"), "must be a number"),
        (lambda: Pad(regime=8), "must be a Regime"),
        (lambda: Pad((0, 1), regime=(NativeLength(),)), "one for each"),
        (lambda: Concat((0, 1)), "must be an integer"),
        (lambda: collate([], {"a": {"b": Stack}}), r"rules\['a'\]\['b'\] must be"),
        (lambda: collate([], [Pad()]), "must map keys"),
        (lambda: collate(xs([1]), {"x": Stack()}, pad_values={"x": 1}), "pad_values names 'x'"),
        (lambda: collate(xs([1]), {"x": {}}), "under 'x'.*got list"),
        (lambda: collate([([1],)], masks={0: "mask"}), "from its Padded.mask"),
        (lambda: collate([{"x": 1}, (1,)]), "got dict and tuple"),
    ],
)
def test_bad_rules_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
