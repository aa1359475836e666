"""Attention over the branches of a row: one variable-length call, or a few padded groups."""

from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from omniloader._checks import Array
from omniloader._core.trees import branch_tokens, padded_groups

_IS_RECENT = torch.__version__ >= "2.13"  # its kernels take windows and grouped heads
# cuDNN builds a graph for each new shape, and the groups' shapes change with every batch.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Group(NamedTuple):
    size: int
    queries: int
    keys: int
    band: Tensor | None  # an additive mask that depends on the distance alone
    padding: Tensor | None  # an additive mask of the keys


class Branches:
    """What the kernels need to know of a row. It is worked out on the host, once for all layers."""

    def __init__(self, boundaries: Array, shared: Array, total: int, device: torch.device) -> None:
        own = np.diff(boundaries)
        if boundaries[0] != 0 or boundaries[-1] != total or (own < 0).any():
            raise ValueError(
                f"boundaries must rise from 0 to the row's {total} tokens, got {boundaries}"
            )
        self.device, self.shares = device, bool(shared.any())
        self.tokens = branch_tokens(boundaries, shared)[(own > 0).repeat(own + shared)]
        self.own, self.lengths = own[own > 0], (own + shared)[own > 0]
        self._groups: dict[Any, Any] = {}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        window: int | None,
        scale: float | None,
        dropout: float,
    ) -> Tensor:
        """Return the attention of `q`, `k` and `v`, which are `[T, heads, size]`."""
        if _fits_varlen(q, v, dropout):
            return self._varlen(q, k, v, causal, window, scale)
        if (kind := (causal, window, q.dtype)) not in self._groups:
            self._groups[kind] = self._grouped(*kind)
        groups, queries, keys, slots = self._groups[kind]
        # The backward pass of split is one copy. That of a slice fills a whole row for each group.
        qs = q.index_select(0, queries).split([each.size * each.queries for each in groups])
        k, v = (x.index_select(0, keys) for x in (k, v))
        options: Any = {"scale": scale}
        if _IS_RECENT and q.is_cpu:
            options["enable_gqa"] = True
        elif k.shape[1] != q.shape[1]:  # a GPU's kernels for masks do not take grouped heads
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        ks, vs = (x.split([each.size * each.keys for each in groups]) for x in (k, v))
        outputs = []
        for group, *parts in zip(groups, qs, ks, vs, strict=True):
            query, key, value = (x.unflatten(0, (group.size, -1)).transpose(1, 2) for x in parts)
            mask = _mask(group)
            with sdpa_kernel(_ANY_SHAPE) if q.is_cuda else nullcontext():
                output = scaled_dot_product_attention(
                    query, key, value, mask, dropout, is_causal=causal and mask is None, **options
                )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, slots)

    def _grouped(self, causal: bool, window: int | None, dtype: torch.dtype) -> tuple[Any, ...]:
        """Return the groups, the tokens of their queries and keys, and each token's output slot."""

        def additive(sees: Array) -> Tensor:
            return self._moved(np.where(sees, 0, torch.finfo(dtype).min / 2), dtype)

        starts, reach = self.lengths.cumsum() - self.lengths, window or self.lengths.max()
        # A kernel skips half of a causal square, so a branch with a short prefix is cheaper whole.
        asked = np.where(2 * self.own > self.lengths, self.lengths, self.own)
        groups, queries, keys, is_own = [], [], [], []
        for members in padded_groups(asked, self.lengths):
            start, length, own = (x[members, None] for x in (starts, self.lengths, self.own))
            down, across = np.arange(asked[members].max()), np.arange(length.max())
            band = padding = None
            if len(across) > reach or (asked[members] < self.lengths[members]).any():
                # With the queries in reverse, each row of the mask is the last one moved by a key.
                distances = length - 1 - np.arange(len(down) + len(across))
                band = additive((abs(distances) < reach) & ((distances >= 0) | (not causal)))
                down = length - 1 - down
            if not causal and length.min() < len(across):
                padding = additive(across < length)[:, None, None]
            groups.append(_Group(len(members), down.shape[-1], len(across), band, padding))
            queries.append((start + down.clip(0, length - 1)).ravel())
            keys.append((start + across.clip(0, length - 1)).ravel())
            is_own.append(((length - own <= down) & (down < length)).ravel())
        asking, read = self.tokens[np.concatenate(queries)], self.tokens[np.concatenate(keys)]
        slots = np.flatnonzero(np.concatenate(is_own))
        return groups, *map(self._moved, (asking, read, slots[asking[slots].argsort()]))

    def _varlen(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, scale: float | None
    ) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        tokens, *boundaries = self._for_varlen
        if self.shares:  # the kernel aligns a causal mask at the end of each branch's keys
            k, v = k.index_select(0, tokens), v.index_select(0, tokens)
        sizes: Any = (*boundaries, int(self.own.max()), int(self.lengths.max()))
        reach = -1 if window is None else window - 1
        sides, grouped = (reach, 0 if causal else reach), q.shape[1] != k.shape[1]
        return varlen_attn(q, k, v, *sizes, scale=scale, window_size=sides, enable_gqa=grouped)

    @cached_property
    def _for_varlen(self) -> list[Tensor]:
        boundaries = (np.append(0, each.cumsum()) for each in (self.own, self.lengths))
        return [self._moved(each, torch.int32) for each in (self.tokens, *boundaries)]

    def _moved(self, array: Array, dtype: torch.dtype = torch.int64) -> Tensor:
        with torch.inference_mode(False):  # the next pass over this layout may need gradients
            return torch.from_numpy(array).to(dtype).to(self.device, non_blocking=True)


@lru_cache(maxsize=8)
def branches_of(layout: bytes, total: int, device: torch.device) -> Branches:
    """Return the branches of a `Layout`'s array. A compiled model's layers each ask for them."""
    boundaries, shared = np.frombuffer(layout, np.int64).reshape(2, -1)
    return Branches(boundaries, shared[1:], total, device)


def _mask(group: _Group) -> Tensor | None:
    if group.band is None:
        return group.padding
    shape = (group.size, 1, group.queries, group.keys)
    mask = group.band.as_strided(shape, (group.band.stride(0), 0, 1, 1))
    if group.padding is not None:
        return mask + group.padding
    return mask if mask.is_cpu else mask.contiguous()  # a GPU's kernels need aligned rows


def _fits_varlen(q: Tensor, v: Tensor, dropout: float) -> bool:
    """Say whether torch's variable-length kernel, which is flash attention, takes these."""
    return (
        _IS_RECENT
        and q.dtype in (torch.float16, torch.bfloat16)
        and not dropout
        and q.shape[2] == v.shape[2] <= 128
        and q.shape[2] % 8 == 0
        and _has_flash(q.device)
    )


@lru_cache
def _has_flash(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
