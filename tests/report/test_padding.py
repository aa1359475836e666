import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader

from omniloader import (
    DistributedBatchSampler,
    FixedLength,
    LengthBucketBatchSampler,
    NativeLength,
    PackingBatchSampler,
    ShuffledSampler,
    TokenBudgetBatchSampler,
    padding_report,
)
from tests.helpers import SAMPLERS, length_lists, partitions, some_lengths


@given(length_lists(7), st.integers(1, 4), st.sampled_from([NativeLength(), NativeLength(4)]))
def test_figures_equal_a_naive_count(lengths, size, regime):
    def shapes(batches):
        return [(len(b), regime.padded_length(max(lengths[i] for i in b))) for b in batches]

    def padded(batches):
        return sum(count * width for count, width in shapes(batches))

    batches = BatchSampler(range(len(lengths)), size, drop_last=False)
    splits = [
        s
        for s in partitions(list(range(len(lengths))))
        if len(s) == len(batches) and max(map(len, s)) <= size
    ]
    report = padding_report(iter(batches), lengths, regime)
    assert (report.real, report.padded) == pytest.approx((sum(lengths), padded(batches)))
    assert (report.num_batches, report.num_shapes) == (len(batches), len(set(shapes(batches))))
    assert report.costliest_size == padded([report.costliest]) == max(padded([b]) for b in batches)
    if any(lengths):
        assert report.waste == pytest.approx(1 - sum(lengths) / padded(batches))
        assert report.least_waste == pytest.approx(1 - sum(lengths) / min(map(padded, splits)))


def test_packs_count_as_packs():
    lengths = [7, 3, 5, 1]
    packer = PackingBatchSampler(range(4), lengths, 10)
    for batches in (packer, DistributedBatchSampler(packer)):
        assert padding_report(batches, lengths).waste == 0
    assert padding_report(list(packer), lengths, FixedLength(10), packed=True).padded == 20
    assert padding_report(list(packer), lengths).padded == 24


def square(n):
    return n**2


@given(length_lists(6), st.integers(1, 3))
def test_a_cost_equals_a_naive_count(lengths, size):
    def spent(batches):
        return sum(len(batch) * max(lengths[i] for i in batch) ** 2 for batch in batches)

    sampler = LengthBucketBatchSampler(range(len(lengths)), lengths, size, 1, cost=square)
    report, batches, real = (
        padding_report(sampler, lengths),
        list(sampler),
        sum(map(square, lengths)),
    )
    assert report == padding_report(batches, lengths, cost=square)
    assert (report.real_cost, report.padded_cost) == pytest.approx((real, spent(batches)))
    assert spent([report.costliest]) == pytest.approx(max(spent([batch]) for batch in batches))
    if real:
        splits = partitions(list(range(len(lengths))))
        least = min(spent(s) for s in splits if len(s) == len(batches) and max(map(len, s)) <= size)
        assert report.waste == pytest.approx(1 - real / spent(batches), abs=1e-9)
        assert report.least_waste == pytest.approx(1 - real / least, abs=1e-9)


def test_the_costliest_batch_need_not_be_the_largest():
    lengths = [2, 3, 3, 3, 10]
    sampler = TokenBudgetBatchSampler(range(5), lengths, 12, cost=square)
    report = padding_report(sampler, lengths)
    assert (report.costliest, report.costliest_size, report.padded) == ([4], 10, 22)
    assert "padded     22, which costs 136\nwaste      3.68% of the cost" in str(report)
    with pytest.raises(TypeError, match="cost must be a function"):
        padding_report(sampler, lengths, cost=2)


def test_a_pack_rounds_each_sample_and_then_its_row():
    lengths = [3, 6]
    packer = PackingBatchSampler(range(2), lengths, 12, regime=NativeLength(4))
    report = padding_report(packer, lengths)
    assert (report.real, report.padded, report.waste, report.cropped) == (9, 12, 0.25, 0)
    assert padding_report(packer, lengths, NativeLength(5)).padded == 15
    assert padding_report(packer, lengths, cost=square).padded_cost == 4**2 + 8**2
    report = padding_report(packer, lengths, FixedLength(15), cost=square)
    assert (report.real_cost, report.padded_cost) == (3**2 + 6**2, 4**2 + 8**2 + 3**2)


@pytest.mark.parametrize("name", ["bucket", "budget", "packing"])
def test_all_windows_are_measured_even_after_a_resume(name):
    lengths = some_lengths(200)

    def build():
        inner = SAMPLERS[name](ShuffledSampler(200, lazy=True), lengths, window=40)
        return DistributedBatchSampler(inner, 2, 1)

    expected = padding_report(list(build()), lengths, packed=name == "packing")
    sampler, resumed = build(), build()
    assert padding_report(sampler, lengths) == expected
    batches = iter(sampler)
    for _ in range(expected.num_batches - 2):
        next(batches)
    resumed.load_state_dict(sampler.state_dict())
    assert padding_report(sampler, lengths) == padding_report(resumed, lengths) == expected
    assert list(resumed) == list(batches)


def test_a_fixed_time_dim_crops_and_says_so():
    report = padding_report([[0, 1]], [2, 10], FixedLength(4))
    assert (report.real, report.padded, report.cropped, report.least_waste) == (6, 8, 6, 0.25)
    assert "bucketing changes nothing" in str(report)
    assert "6 (50.00% of the data)" in str(report)


def test_several_fields_sum():
    report = padding_report([[0, 1]], [[1, 5], [3, 2]], [NativeLength(), NativeLength(8)])
    assert (report.real, report.padded, report.least_waste) == (11, 22, None)


def test_our_samplers_are_measured_without_advancing():
    lengths = some_lengths(50)
    sampler = SAMPLERS["bucket"](range(50), lengths)
    assert padding_report(sampler, lengths) == padding_report(list(sampler), lengths)
    assert sampler.epoch == 1


def test_empty_and_bad_batches():
    assert "waste      0.00%" in str(padding_report([], []))
    with pytest.raises(ValueError, match="index -1"):
        padding_report([[-1]], [1])
    with pytest.raises(ValueError, match="batch 1 is empty"):
        padding_report([[0], []], [1])
    with pytest.raises(TypeError, match="index lists"):
        padding_report(range(2), [1, 2])
    with pytest.raises(TypeError, match="the loader's batch_sampler"):
        padding_report(DataLoader(range(2)), [1, 2])
