"""packed_attention against plain attention under a dense mask."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from omniloader import DynamicCollator, PackedCollator
from omniloader.attention import check_model, packed_attention


def dense_attention(q, k, v, lengths, causal, window=None, scale=None):
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    back = torch.arange(len(sample))[:, None] - torch.arange(len(sample))
    sees = (
        (sample[:, None] == sample) & (back.abs() < (window or 999)) & ((back >= 0) | (not causal))
    )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~sees, -torch.inf).softmax(-1) @ v


def random_inputs(total, key_heads=2):
    shapes = [(1, 4, total, 8), (1, key_heads, total, 8), (1, key_heads, total, 6)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return output, *torch.autograd.grad((output * weights).sum(), inputs)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 3])
@pytest.mark.parametrize("count", [1, 4, 40])
def test_outputs_and_gradients_equal_those_under_a_dense_mask(causal, window, count):
    torch.manual_seed(0)
    lengths = [5, *np.random.default_rng(count).integers(0, 7, count - 1).tolist()]
    inputs = random_inputs(sum(lengths), key_heads=4 if count == 4 else 2)
    options = {"causal": causal, "window": window, "scale": 0.5 if window else None}
    output = packed_attention(*inputs, torch.tensor([0, *lengths]).cumsum(0), **options)
    expected = dense_attention(*inputs, lengths, **options)
    torch.testing.assert_close(with_gradients(output, inputs), with_gradients(expected, inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_twenty_packs_compile_once():
    torch.manual_seed(0)
    counter, rng = CompileCounterWithBackend("aot_eager"), np.random.default_rng(0)
    attend = torch.compile(packed_attention, backend=counter, fullgraph=True, dynamic=False)
    for count in [2, 3, 4, 5, 6] * 4:
        lengths = rng.integers(1, 6, count).tolist()
        pack = PackedCollator(pad_to=32)([{"input_ids": [1] * n} for n in lengths])
        inputs = random_inputs(32)
        output = attend(*inputs, pack["pack_boundaries"], causal=True, window=4)
        expected = dense_attention(*inputs, [*lengths, 32 - sum(lengths)], True, 4)
        torch.testing.assert_close(with_gradients(output, inputs), with_gradients(expected, inputs))
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_drops_the_weights_that_the_forward_pass_dropped(compiled):
    torch.manual_seed(0)
    attend = torch.compile(packed_attention, backend="aot_eager", disable=not compiled)
    q, k, v = random_inputs(9)
    first, second = (
        attend(q, k, v, torch.tensor([0, 4, 9]), causal=False, dropout=0.5) for _ in "ab"
    )
    assert not torch.equal(first, second)
    (gradient,) = torch.autograd.grad(first.sum(), v)
    torch.testing.assert_close((gradient * v).sum(), first.sum())  # the output is linear in v


@pytest.mark.parametrize("boundaries", [[0, 4], [4, 9], [0, 6, 4, 9], [[0, 9]]], ids=str)
def test_boundaries_that_do_not_fit_the_row_are_refused(boundaries):
    with pytest.raises(ValueError, match="rise from 0 to the row's 9 tokens"):
        packed_attention(*random_inputs(9), torch.tensor(boundaries), causal=True)


def test_shapes_that_are_no_pack_are_refused():
    with pytest.raises(ValueError, match=r"must be \[1, heads, T, size\]"):
        packed_attention(*random_inputs(9, key_heads=3), torch.tensor([0, 9]), causal=True)


def test_the_check_leaves_other_models_alone_but_refuses_data_parallel():
    model = torch.nn.Linear(1, 1)  # it would fail on tokens, and the check would warn
    check_model(model, PackedCollator())
    check_model(torch.nn.DataParallel(model), DynamicCollator())
    with pytest.raises(ValueError, match="DataParallel cuts the boundaries"):
        check_model(torch.nn.DataParallel(model), PackedCollator())
