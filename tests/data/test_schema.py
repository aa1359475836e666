import pickle

import pytest
import torch

from omniloader import DatasetSchema, TensorSpec, UnifiedSchema


def test_shapes_and_placeholders():
    video = TensorSpec("video", shape=(3, 2), time_dim=4, dtype="float16", placeholder=-1)
    assert (video.is_sequence, video.value_shape, video.mask_shape) == (True, (4, 3, 2), (4,))
    assert video.placeholder_value().equal(torch.full((4, 3, 2), -1, dtype=torch.float16))
    assert video.placeholder_mask().tolist() == [False] * 4
    scalar = TensorSpec("y")
    assert (scalar.is_sequence, scalar.value_shape, scalar.placeholder_mask().shape) == (
        False,
        (),
        (),
    )
    assert pickle.loads(pickle.dumps(video)) == video


def test_the_union_keeps_order_and_equal_specs_agree():
    first = DatasetSchema([TensorSpec("b", 2, placeholder=float("nan"))], [TensorSpec("y")])
    second = DatasetSchema([TensorSpec("a"), TensorSpec("b", shape=[2], placeholder=float("nan"))])
    union = UnifiedSchema([first, second])
    assert (union.feature_keys, union.target_keys, len(union)) == (["b", "a"], ["y"], 3)
    assert union.keys == {"a", "b", "y"}
    assert union.spec("b").trailing_shape == (2,)
    with pytest.raises(KeyError, match="no key 'c'"):
        union.spec("c")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TensorSpec("x", shape=()), "empty"),
        (lambda: TensorSpec("x", shape=(2, 0)), "at least 1"),
        (lambda: TensorSpec("x", time_dim=0), "time_dim"),
        (lambda: TensorSpec("x", 2, (3,)), "give one"),
        (lambda: TensorSpec("x", dtype="uint8", placeholder=-100), "cannot hold"),
        (lambda: TensorSpec("x", dtype="nn"), "dtype"),
        (lambda: DatasetSchema([TensorSpec("x")], [TensorSpec("x")]), "twice"),
        (lambda: DatasetSchema([TensorSpec("x"), TensorSpec("x_mask")]), "is the mask of"),
        (lambda: UnifiedSchema(DatasetSchema([TensorSpec("x", n)]) for n in (1, 2)), "differ"),
        (
            lambda: UnifiedSchema(DatasetSchema([TensorSpec("x", placeholder=n)]) for n in (1, 2)),
            "differ",
        ),
    ],
)
def test_bad_specs_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
