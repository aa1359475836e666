"""Attention over a packed row, at the cost of its samples and not of the whole row."""

import torch
from torch import Tensor

from omniloader._checks import whole_number_or_none
from omniloader.attention._kernels import Branches, branches_of
from omniloader.attention._operator import compiled_attention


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
            `pack_boundaries`. A boundary may be repeated. Keep it on the CPU, or each call waits
            for the GPU.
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
    if boundaries.ndim != 1:
        raise ValueError(f"boundaries must have one axis, got the shape {tuple(boundaries.shape)}")
    return Layout(boundaries).attend(q, k, v, causal, window, scale, dropout)


class Layout:
    """A row's branches, as in `_core/trees.py`. Make one for a forward pass, for all its layers."""

    def __init__(self, boundaries: Tensor, shared: Tensor | None = None) -> None:
        boundaries = boundaries.to("cpu", torch.int64)
        shared = torch.zeros_like(boundaries[1:]) if shared is None else shared
        self.array = torch.stack([boundaries, torch.cat([shared.new_zeros(1), shared])])
        self._branches: dict[torch.device, Branches] = {}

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
        """Let each branch's own tokens attend to all of its tokens, as `packed_attention` does."""
        is_one_row = q.ndim == k.ndim == 4 and len(q) == len(k) == 1 and q.shape[2] == k.shape[2]
        if not is_one_row or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
            raise ValueError(
                "q, k and v must be [1, heads, T, size], and the heads of k and v must divide "
                f"those of q, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
            )
        if torch.is_autocast_enabled(q.device.type):  # autocast does not reach inside an operator
            q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        if torch.compiler.is_compiling():
            rows = compiled_attention(q, k, v, self.array, causal, window, scale, dropout)
        else:
            if q.device not in self._branches:
                array = self.array.numpy().tobytes()
                self._branches[q.device] = branches_of(array, len(q), q.device)
            window = whole_number_or_none("window", window)
            rows = self._branches[q.device].attend(q, k, v, causal, window, scale, dropout)
        return rows.transpose(0, 1).unsqueeze(0)
