"""Attention over a packed row, at the cost of its samples and not of the whole row."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omniloader._checks import Array, whole_number_or_none

_HAS_VARLEN = torch.__version__ >= "2.13"  # with windows and grouped heads


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    boundaries: Tensor,
    *,
    causal: bool,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend inside each sample of a pack, like `scaled_dot_product_attention` on each alone.

    Under `torch.compile` it is one operator, so the samples' lengths cause no recompilation.

    Args:
        q: The queries, `[1, heads, T, size]`.
        k: The keys. Their heads may be fewer, if they divide those of `q`.
        v: The values, with the heads of `k`.
        boundaries: Where the samples start, and then `T`. It is a pack's `cu_seq_lens_q`, or its
            `pack_boundaries`. A boundary may be repeated.
        causal: Whether a token sees only itself and those before it.
        window: A token sees only those that are fewer than this many places away.
        scale: The factor of the scores, by default `size ** -0.5`.
        dropout: The probability of dropping an attention weight.

    Returns:
        A tensor of shape `[1, heads, T, size of v]`.

    Examples:
        >>> q = k = torch.zeros(1, 1, 3, 1)
        >>> v = torch.tensor([2.0, 4.0, 9.0]).view(1, 1, 3, 1)
        >>> packed_attention(q, k, v, torch.tensor([0, 2, 3]), causal=True).flatten().tolist()
        [2.0, 3.0, 9.0]
    """
    is_one_row = q.ndim == k.ndim == 4 and len(q) == len(k) == 1 and q.shape[2] == k.shape[2]
    if not is_one_row or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
        raise ValueError(
            "q, k and v must be [1, heads, T, size], and the heads of k and v must divide those "
            f"of q, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if torch.is_autocast_enabled(q.device.type):  # autocast does not reach inside an operator
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if not torch.compiler.is_compiling():
        return _attend(q, k, v, _lengths(boundaries, q), causal, window, scale, dropout)
    seed = torch.randint(2**62, ()) if dropout else None
    return _operator(q, k, v, boundaries, seed, causal, window, scale, dropout)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Array,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    window = whole_number_or_none("window", window)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))  # [T, heads, size]
    if _fits_varlen(q, v, dropout):
        rows = _varlen(q, k, v, lengths, causal, window, scale)
    else:
        rows = _by_length(q, k, v, lengths, causal, window, scale, dropout)
    return rows.transpose(0, 1).unsqueeze(0)


def _lengths(boundaries: Tensor, q: Tensor) -> Array:
    edges, total = np.array(boundaries.tolist()), q.shape[2]
    if edges.ndim != 1 or edges[0] != 0 or edges[-1] != total or (np.diff(edges) < 0).any():
        raise ValueError(f"boundaries must rise from 0 to the row's {total} tokens, got {edges}")
    return np.diff(np.unique(edges))


def _by_length(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Array,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Run each stretch of equally long samples as one batch, which needs no padding."""
    stretches = np.count_nonzero(np.diff(lengths)) + 1
    if stretches > 2 * len(np.unique(lengths)):  # sorting copies the row, but saves many calls
        order = torch.from_numpy(np.argsort(lengths.repeat(lengths), kind="stable")).to(q.device)
        q, k, v = (x.index_select(0, order) for x in (q, k, v))
        rows = _by_length(q, k, v, np.sort(lengths), causal, window, scale, dropout)
        return rows.index_select(0, order.argsort())
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    shapes = [(len(list(run)), length) for length, run in groupby(lengths.tolist())]
    sizes = [count * length for count, length in shapes]
    outputs = []
    # The backward pass of split is one copy. That of a slice fills a whole row for each sample.
    for shape, *parts in zip(shapes, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        mask = _window_mask(shape[1], window, causal, q.device)
        query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        output = scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal and mask is None, scale=scale
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _window_mask(
    length: int, window: int | None, causal: bool, device: torch.device
) -> Tensor | None:
    if window is None or length <= window:
        return None
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.triu_(1 - window).tril_(0 if causal else window - 1)


def _fits_varlen(q: Tensor, v: Tensor, dropout: float) -> bool:
    """Say whether torch's variable-length kernel, which is flash attention, takes these."""
    return (
        _HAS_VARLEN
        and q.is_cuda
        and q.dtype in (torch.float16, torch.bfloat16)
        and not dropout
        and q.shape[2] == v.shape[2] <= 128
        and q.shape[2] % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Array,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    edges = torch.tensor([0, *lengths.cumsum().tolist()], dtype=torch.int32, device=q.device)
    longest, reach = int(lengths.max()), -1 if window is None else window - 1
    sides, grouped = (reach, 0 if causal else reach), q.shape[1] != k.shape[1]
    rows: Any = varlen_attn(
        q, k, v, edges, edges, longest, longest, scale=scale, window_size=sides, enable_gqa=grouped
    )
    return rows


# The compiler cannot trace a loop over the samples, so it gets an operator that hides the loop.
# The backward pass runs the attention again, and the seed makes it drop the same weights.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor boundaries, Tensor? seed, "
    "bool causal, SymInt? window, float? scale, float dropout"
)


@torch.library.custom_op(
    "omniloader::packed_attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
def _operator(q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor, seed: Any, *options: Any) -> Any:
    with _seeded(seed, q.device):
        return _attend(q, k, v, _lengths(boundaries, q), *options).contiguous()


@torch.library.custom_op(
    "omniloader::packed_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor, seed: Any, *options: Any
) -> Any:
    lengths = _lengths(boundaries, q)  # inside vjp, torch 2.4 cannot read a tensor's values
    with _seeded(seed, q.device):
        backward = torch.func.vjp(lambda q, k, v: _attend(q, k, v, lengths, *options), q, k, v)[1]
    return tuple(each.contiguous() for each in backward(grad))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> Any:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


_operator.register_fake(lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])))
_gradients.register_fake(lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
_operator.register_autograd(_backward, setup_context=_save)


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        (torch.default_generator if is_cpu else getattr(torch, device.type)).manual_seed(int(seed))
        yield
