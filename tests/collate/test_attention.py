"""Attention over packs and trees, against plain attention under a dense mask."""

import gc
import weakref
from collections import Counter
from functools import partial
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from omniloader import DynamicCollator, PackedCollator
from omniloader._core.trees import lay_out, padded_groups
from omniloader.attention import _kernels, check_model, packed_attention
from omniloader.attention.packed import Layout


def dense_attention(q, k, v, lengths, causal, window=None, scale=None):
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    back = torch.arange(len(sample))[:, None] - torch.arange(len(sample))
    sees = (
        (sample[:, None] == sample) & (back.abs() < (window or 999)) & ((back >= 0) | (not causal))
    )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~sees, -torch.inf).softmax(-1) @ v


def random_inputs(total, key_heads=2, value_size=6):
    shapes = [(1, 4, total, 8), (1, key_heads, total, 8), (1, key_heads, total, value_size)]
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
    with pytest.raises(ValueError, match=r"rise from 0 to the row's 9 tokens|have one axis"):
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


def random_tree(seed):
    """Return ids in which 0 is padding, and their layout."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 3, (rng.integers(1, 14), 24))
    for row in range(1, len(ids)):
        shared = rng.integers(25)
        ids[row, :shared] = ids[rng.integers(row), :shared]
    ids *= np.arange(24) < rng.integers(1, 25, (len(ids), 1))
    return ids, lay_out(ids > 0, ids[..., None])


def layout_of(tree):
    return Layout(torch.from_numpy(tree.boundaries), torch.from_numpy(tree.shared))


def attention_of_rows(q, k, v, ids, tree, window):
    """Attend in each row alone, and take each token from the cell that it came from."""
    tokens, real = tree.tokens[ids.ravel() > 0], np.flatnonzero(ids)
    rows = dense_attention(*(x[:, :, tokens] for x in (q, k, v)), (ids > 0).sum(1), True, window)
    return rows[:, :, real.searchsorted(tree.cells)]


def test_a_tree_holds_each_prefix_once_unless_it_is_short():
    for seed in range(200):
        ids, tree = random_tree(seed)
        prefixes = [tuple(row[: n + 1]) for row in ids for n in range(24)]
        for cell in np.flatnonzero(ids):
            assert prefixes[tree.cells[tree.tokens[cell]]] == prefixes[cell]
        copies = Counter(prefixes[cell] for cell in tree.cells)
        assert all(count == 1 or len(prefix) < 4 for prefix, count in copies.items())


def test_groups_are_the_cheapest_runs_of_the_sorted_lengths():
    def cost(groups):
        return sum(len(each) * max(each) ** 2 + 512 for each in groups)

    for seed in range(10):
        lengths = np.sort(np.random.default_rng(seed).integers(1, 300, 11))
        cuts = (each for n in range(8) for each in combinations(range(1, 11), n))
        least = min(cost(np.split(lengths, each)) for each in cuts)
        assert cost([lengths[each] for each in padded_groups(lengths, lengths)]) == least


@pytest.mark.parametrize("window", [None, 5])
def test_trees_give_each_row_its_own_attention(window):
    for seed in range(30):
        ids, tree = random_tree(seed)
        inputs = random_inputs(len(tree.cells))
        output = layout_of(tree).attend(*inputs, True, window, None, 0.0)
        expected = attention_of_rows(*inputs, ids, tree, window)
        torch.testing.assert_close(with_gradients(output, inputs), with_gradients(expected, inputs))


@pytest.fixture
def kernel_calls(monkeypatch):
    """Note the shapes of the queries and the output of every call of SDPA."""
    calls = []

    def noting(query, *args, **kwargs):
        output = torch.nn.functional.scaled_dot_product_attention(query, *args, **kwargs)
        calls.append((query.shape, weakref.ref(output.untyped_storage())))
        return output

    monkeypatch.setattr(_kernels, "scaled_dot_product_attention", noting)
    return calls


@pytest.mark.parametrize("causal", [True, False])
def test_183_samples_take_8_calls_and_a_third_more_work(causal, kernel_calls):
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 183).astype(int) + 1
    boundaries = torch.tensor([0, *lengths.cumsum()])
    packed_attention(*random_inputs(lengths.sum()), boundaries, causal=causal, dropout=0.1)
    assert len(kernel_calls) <= 8
    assert sum(n * size**2 for (n, _, size, _), _ in kernel_calls) <= (lengths**2).sum() * 4 / 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_backward_pass_reuses_the_forward_pass_and_frees_it(kernel_calls):
    attend = torch.compile(packed_attention, backend="aot_eager", fullgraph=True)
    output = attend(*random_inputs(9, value_size=8), torch.tensor([0, 4, 9]), causal=True)
    ((_, memory),) = kernel_calls
    assert memory() is not None
    output.sum().backward()
    gc.collect()
    assert (len(kernel_calls), memory()) == (1, None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.torch.cpu.amp.autocast:FutureWarning")  # in torch 2.4 itself
@pytest.mark.parametrize("inside", [False, True])
def test_a_compiled_checkpoint_drops_the_same_weights_again(inside):
    if not inside and torch.__version__ < "2.5":
        pytest.skip("it cannot compile anything inside a checkpoint")

    def attend(*inputs):
        return packed_attention(*inputs, torch.tensor([0, 4, 9]), causal=True, dropout=0.5)

    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    q, k, v = random_inputs(9)
    if inside:
        output = compiled(lambda *x: checkpoint(attend, *x, use_reentrant=False))(q, k, v)
    else:
        output = checkpoint(compiled(attend), q, k, v, use_reentrant=False)
    (gradient,) = torch.autograd.grad(output.sum(), v)
    torch.testing.assert_close((gradient * v).sum(), output.sum())


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it has no such tag")
def test_the_operators_stay_out_of_cuda_graphs():
    operators = (
        torch.ops.omniloader.packed_attention,
        torch.ops.omniloader.packed_attention_backward,
    )
    assert all(torch.Tag.cudagraph_unsafe in each.default.tags for each in operators)


def test_a_layout_from_inference_mode_serves_training():
    inputs, boundaries = random_inputs(11), torch.tensor([0, 4, 11])
    with torch.inference_mode():
        packed_attention(*inputs, boundaries, causal=False)
    output = packed_attention(*inputs, boundaries, causal=False)
    expected = dense_attention(*inputs, [4, 7], False)
    torch.testing.assert_close(with_gradients(output, inputs), with_gradients(expected, inputs))


def flash_weights(q, k, edges_q, edges_k, causal, scale, window_size_left, window_size_right):
    """Return `[heads, queries, keys]` as flash attention defines them: aligned at the end."""
    assert edges_q.dtype == edges_k.dtype == torch.int32
    sees = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(edges_q), pairwise(edges_k), strict=True):
        back = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        left, right = (999 if n < 0 else n for n in (window_size_left, window_size_right))
        sees[a:b, c:d] = (back <= left) & (-back <= (0 if causal else right))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * (scale or q.shape[2] ** -0.5)
    return scores.masked_fill(~sees, -torch.inf).softmax(2)


@pytest.fixture
def flash_calls(monkeypatch):
    """Put plain arithmetic under torch's `varlen_attn`, in place of the GPU's two kernels."""
    calls = []

    def forward(q, k, v, *args, **options):
        edges_q, edges_k, most_q, most_k, _, causal, _ = args
        assert (most_q, most_k) == (edges_q.diff().max(), edges_k.diff().max())
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        weights = flash_weights(
            q, k, edges_q, edges_k, causal, options.pop("scale", None), **options
        )
        calls.append("forward")
        output = torch.einsum("hqk,khd->qhd", weights, v.float()).to(q.dtype)
        return torch.empty_like(q).copy_(output), weights.sum(2), *(torch.empty(0) for _ in "abc")

    def backward(grad, q, k, v, _, __, edges_q, edges_k, *args, scale=None, **options):
        calls.append("backward")
        copies = q.shape[1] // k.shape[1]
        q, grad, k, v = (
            q.float(),
            grad.float(),
            *(x.float().repeat_interleave(copies, 1) for x in (k, v)),
        )
        weights = flash_weights(q, k, edges_q, edges_k, args[3], scale, **options)
        of_weights = torch.einsum("qhd,khd->hqk", grad, v)
        of_scores = weights * (of_weights - (weights * of_weights).sum(2, keepdim=True))
        of_scores *= scale or q.shape[2] ** -0.5
        of_k, of_v = (
            torch.einsum("hqk,qhd->khd", a, b).unflatten(1, (-1, copies)).sum(2)
            for a, b in ((of_scores, q), (weights, grad))
        )
        return tuple(x.bfloat16() for x in (torch.einsum("hqk,khd->qhd", of_scores, k), of_k, of_v))

    monkeypatch.setattr(_kernels, "_has_flash", lambda device: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its varlen_attn is not used")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 5), (False, None), (False, 5)])
def test_the_variable_length_path_takes_one_call_each_way(causal, window, compiled, flash_calls):
    torch.compiler.reset()
    ids, tree = random_tree(0)
    assert tree.shared.any()
    tree = tree if causal else lay_out(ids > 0)
    inputs = [
        x.detach().bfloat16().requires_grad_() for x in random_inputs(len(tree.cells), value_size=8)
    ]
    attend = torch.compile(Layout.attend, backend="aot_eager", fullgraph=True, disable=not compiled)
    actual = with_gradients(attend(layout_of(tree), *inputs, causal, window, None, 0.0), inputs)
    assert flash_calls == ["forward", "backward"]
    exact = [x.float() for x in inputs]
    if causal:
        expected = attention_of_rows(*exact, ids, tree, window)
    else:
        expected = dense_attention(*exact, (ids > 0).sum(1), False, window)
    close = {"atol": 0.04, "rtol": 0.02, "check_dtype": False}
    torch.testing.assert_close(actual, with_gradients(expected, inputs), **close)
