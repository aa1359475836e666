"""Where all randomness comes from.

Saved runs depend on these draws, so they use only what NumPy promises to keep across its
releases: `SeedSequence`, a bit generator's raw output and the methods of `RandomState`.
"""

import numpy as np

from omniloader._checks import Array, whole_number


def epoch_seed(seed: int, epoch: int, purpose: str) -> int:
    """Return a different 32-bit seed for each run, epoch and use of randomness.

    Use it instead of `seed + epoch`, which is the same for seed 0 at epoch 1 and seed 1 at epoch 0.

    Examples:
        >>> epoch_seed(0, 1, "augment") == epoch_seed(1, 0, "augment")
        False
    """
    if not isinstance(purpose, str):
        raise TypeError(f"purpose must be a string such as 'augment', got {purpose!r}")
    key = (whole_number("epoch", epoch, 0), *purpose.encode())
    sequence = np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=key)
    return int(sequence.generate_state(1)[0])


def permutation(size: int, seed: int) -> Array:
    """Return `range(size)` in a random order."""
    # Sorting random words that carry their position in the low bits is twice as fast as a
    # shuffle's scattered swaps, and no two words are equal, so any sort gives the same order.
    position_bits = np.uint64((1 << size.bit_length()) - 1)
    words = np.random.PCG64(seed).random_raw(size)
    words &= ~position_bits
    words |= np.arange(size, dtype=np.uint64)
    words.sort()
    words &= position_bits
    return words.view(np.int64)
