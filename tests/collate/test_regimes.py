from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omniloader import FixedLength, NativeLength, TieredLength
from tests.helpers import length_lists


def test_padded_lengths():
    assert [NativeLength(8).padded_length(n) for n in (0, 1, 8, 9)] == [0, 8, 8, 16]
    assert NativeLength().padded_length(1.25) == 1.25
    assert [TieredLength([4, 9]).padded_length(n) for n in (0, 4, 5, 9)] == [4, 4, 9, 9]
    assert [FixedLength(5).padded_length(n) for n in (1, 9)] == [5, 5]


@given(length_lists(14).filter(any), st.integers(1, 5))
def test_fitted_tiers_pad_the_brute_force_least(lengths, count):
    def cost(tiers):
        return sum(map(TieredLength(tiers).padded_length, lengths))

    *others, longest = sorted(set(lengths) - {0})
    options = combinations(others, min(count - 1, len(others)))
    tiers = TieredLength.fit(lengths, count).tiers
    assert len(tiers) <= count
    assert cost(tiers) == pytest.approx(min(cost([*some, longest]) for some in options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NativeLength(0), "multiple_of"),
        (lambda: FixedLength(-1), "time_dim"),
        (lambda: TieredLength([]), "rising"),
        (lambda: TieredLength([8, 4]), "rising"),
        (lambda: TieredLength([4]).padded_length(5), "beyond the last tier"),
        (lambda: TieredLength.fit([], 2), "lengths"),
        (lambda: TieredLength.fit([1, -2], 2), r"lengths\[1\]"),
        (lambda: TieredLength.fit([1], 0), "count"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
