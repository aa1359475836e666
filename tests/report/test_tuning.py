import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from torch.utils.data import BatchSampler, DistributedSampler

from omniloader import (
    Buckets,
    Budget,
    LengthBucketBatchSampler,
    Loader,
    PackingBatchSampler,
    ShuffledSampler,
    TokenBudgetBatchSampler,
    padding_report,
    tune,
)
from tests.helpers import at_epoch, chunks, flat, padded_size
from tests.ranks import on_ranks

LENGTHS = np.random.RandomState(0).lognormal(4, 0.7, 900).astype(int)
PAIRS = np.column_stack([LENGTHS, np.roll(LENGTHS, 1) // 2])


def loader_of(result, lengths):
    assert result.code in str(result)
    exec(result.code, names := {"lengths": lengths})
    return names["loader"]


@pytest.mark.parametrize("lengths", [LENGTHS, PAIRS], ids=["one field", "two fields"])
@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3},
        {"max_tokens": 300},
        {"step_size": 50},
        {"step_size": 60, "max_tokens": 400, "quadratic": 50},
    ],
)
def test_the_printed_loader_gives_the_printed_figures(lengths, options):
    result = tune(lengths, 8, **options)
    best, loader = result.recommended, loader_of(result, lengths)

    def cost(n):
        return (n + n**2 / options.get("quadratic", np.inf)).sum()

    steps = [[batch for batch, _ in step] for step in loader.steps("samples")]
    batches = flat(steps)
    assert len(flat(steps[0])) == options.get("step_size", 8)
    assert (best.num_steps, best.num_batches) == (len(steps), len(batches))
    assert best.largest_batch == max(padded_size([batch], lengths) for batch in batches)
    spent = sum(len(batch) * cost(lengths[batch].max(axis=0)) for batch in batches)
    assert best.waste == pytest.approx(1 - cost(lengths) / spent)


@pytest.mark.parametrize("lengths", [LENGTHS, PAIRS], ids=["one field", "two fields"])
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_rows_of_plain_batches_are_a_loaders(lengths, ranks):
    for trial in tune(lengths, 8, max_tokens=300, ranks=ranks).trials[2:-1]:
        options = {key: value for key, value in trial.options.items() if key != "bucket_multiplier"}
        window = options.pop("window", None)
        policy = {"bucket": Buckets, "budget": Budget}[trial.kind](**options)
        loader = Loader(range(900), policy, lengths, window=window, collate_fn=list)
        loaders = [loader.replace(num_replicas=ranks, rank=rank) for rank in range(ranks)]
        shares, following = list(map(list, loaders)), flat(loaders)
        costs = np.array([[padded_size([batch], lengths) for batch in own] for own in shares])
        assert (trial.num_steps, trial.num_batches) == (costs.shape[1], costs.size)
        assert trial.largest_batch == costs.max()
        assert trial.waste == pytest.approx(1 - lengths.sum() / costs.sum())
        assert trial.wait == pytest.approx(1 - costs.mean() / costs.max(axis=0).mean())
        first, second = (
            {*flat(combinations(sorted(b), 2) for b in e)} for e in (flat(shares), following)
        )
        assert trial.repeat_rate == pytest.approx(len(first & second) / len(first))


def test_the_least_padding_is_shown_with_the_way_to_get_it():
    result = tune(LENGTHS, 8)
    least = padding_report(chunks(range(900), 8), LENGTHS).least_waste
    assert result.trials[-2].waste > result.trials[-1].waste == pytest.approx(least)
    assert "use Buckets(8, remainder='spread') with window=900" in str(result)


def step_costs(result):
    steps = loader_of(result, LENGTHS).steps("samples")
    return [padded_size([batch for batch, weight in step if weight], LENGTHS) for step in steps]


def test_steps_on_real_ranks_wait_as_long_as_printed():
    result = tune(LENGTHS, 8, step_size=60, max_tokens=400, ranks=3)
    costs = np.array(on_ranks(3, step_costs, result))
    assert result.recommended.wait == pytest.approx(1 - costs.mean() / costs.max(axis=0).mean())


def test_a_trials_options_build_the_same_batches_with_a_sampler():
    samplers = {"bucket": LengthBucketBatchSampler, "budget": TokenBudgetBatchSampler}
    for trial in tune(LENGTHS, 8, max_tokens=512).trials[2:-1]:
        order = ShuffledSampler(900, lazy=trial.options.get("window", 900) < 900)
        batches = at_epoch(samplers[trial.kind](order, LENGTHS, **trial.options), 0)
        assert trial.waste == pytest.approx(padding_report(batches, LENGTHS).waste)


@pytest.mark.parametrize("lengths", [LENGTHS, PAIRS], ids=["one field", "two fields"])
@pytest.mark.parametrize(("ranks", "seed"), [(1, 0), (4, 0), (7, 3), (200, 0)])
def test_the_random_row_is_a_distributed_samplers(lengths, ranks, seed):
    samplers = [DistributedSampler(lengths, ranks, rank, seed=seed) for rank in range(ranks)]
    shares = [list(BatchSampler(sampler, 8, drop_last=False)) for sampler in samplers]
    costs = np.array([[padded_size([batch], lengths) for batch in share] for share in shares])
    random = tune(lengths, 8, ranks=ranks, seed=seed).trials[0]
    assert (random.num_batches, random.largest_batch) == (costs.size, costs.max())
    assert random.waste == pytest.approx(1 - lengths[flat(flat(shares))].sum() / costs.sum())
    assert random.wait == pytest.approx(1 - costs.mean() / costs.max(axis=0).mean())


@pytest.mark.parametrize(
    ("lengths", "options", "largest", "waste", "wait"),
    [
        # The packs are [7, 3] and [4, 4]. Padded, they would cost 14 and 8.
        ([7, 3, 4, 4], {}, 10, 2 / 20, 2 / 20),
        ([7, 3, 4, 4], {"quadratic": 1}, 10, 2 / 20, 1 - (68 + 40) / (2 * 68)),
        ([5, 4, 8], {}, 9, 3 / 20, 1 / 18),
        ([15, 4, 4], {}, 15, 2 / 25, 7 / 30),
        # The fullest fields are 9 of 10 and 16 of 20.
        ([[9, 2], [2, 8], [2, 8]], {"max_tokens": [10, 20]}, 20, 0.15, 9 / 40),
    ],
)
def test_packs_cost_their_sum_and_waste_their_empty_room(lengths, options, largest, waste, wait):
    packs = tune(lengths, 2, ranks=2, **{"max_tokens": 10} | options).trials[-1]
    assert (packs.kind, packs.num_batches, packs.largest_batch) == ("packing", 2, largest)
    assert (packs.waste, packs.wait) == pytest.approx((waste, wait))


def test_the_packs_are_the_samplers_own():
    packs = tune(LENGTHS, 8, max_tokens=512).trials[-1]
    count = len(PackingBatchSampler(ShuffledSampler(900), LENGTHS, **packs.options))
    assert (packs.options, packs.num_batches) == ({"max_tokens": 512}, count)
    assert packs.waste == pytest.approx(1 - LENGTHS.sum() / (512 * count))


def test_a_budget_is_filled_to_its_limit_and_no_further():
    for limit, batches, largest in [(15, 4, 12), (16, 3, 16), (17, 3, 16)]:
        for trial in tune([4] * 12, 2, max_tokens=limit).trials[-2:]:
            assert (trial.num_batches, trial.largest_batch) == (batches, largest)


@pytest.mark.parametrize("lengths", [LENGTHS, PAIRS], ids=["one field", "two fields"])
@pytest.mark.parametrize("options", [{}, {"max_tokens": 300, "quadratic": 50, "seed": 1}])
def test_the_printed_stream_gives_nearly_the_printed_figures(lengths, options):
    result = tune(lengths, 8, window=200, **options)
    loader, best = loader_of(result, lengths), result.recommended
    batches = list(loader)
    assert sorted(flat(batches)) == list(range(900))
    assert best.name == f"{'budget' if options else 'bucket'}, window=200"
    report = padding_report(batches, lengths, cost=loader.arguments["policy"].cost)
    assert (best.num_batches, best.waste) == pytest.approx((len(batches), report.waste), rel=0.25)
    assert best.waste < result.trials[1].waste < result.trials[0].waste


def test_a_streams_ranks_wait_less_than_random_batches():
    random, *_, stream = tune(LENGTHS, 4, window=100, ranks=3).trials
    assert stream.num_batches == 225
    assert 0 < stream.wait < random.wait / 2


def test_a_sample_gives_nearly_the_figures_of_its_printed_code():
    lengths = np.sort(np.random.RandomState(0).lognormal(4, 0.7, 10_000).astype(int))
    result = tune(lengths, 8, max_tokens=1000, estimate_from=2000)
    assert str(result).startswith("10,000 samples; the figures are estimated from a random sample")
    assert (result.estimated_from, result.oversize) == (2000, (lengths > 1000).sum())
    assert result.trials[0].largest_batch == 8 * lengths.max()
    assert result.trials[1].num_steps == 1250
    loader, best = loader_of(result, lengths), result.recommended
    batches = [batch for step in loader.steps("samples") for batch, _ in step]
    assert best.num_batches == pytest.approx(len(batches), rel=0.03)
    assert best.waste == pytest.approx(padding_report(batches, lengths).waste, abs=0.02)
    (buckets,) = (trial for trial in result.trials if trial.name == "bucket, window=400")
    loader = Loader(range(10_000), Buckets(8), lengths, window=400, collate_fn=list)
    first, second = ({*flat(combinations(sorted(b), 2) for b in loader)} for _ in range(2))
    assert buckets.repeat_rate == pytest.approx(len(first & second) / len(first), rel=0.15)


def test_a_hundred_million_lengths_are_sampled_and_not_copied():
    lengths = np.broadcast_to(np.uint8(200), 100_000_000)
    tracemalloc.start()
    result = tune(lengths, 32, estimate_from=3200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.trials[-1].num_batches, result.trials[-1].largest_batch) == (3_125_000, 6400)
    assert peak < 30e6


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "lengths is empty"),
        (PAIRS, {"max_tokens": [1, 2, 3]}, "max_tokens has 3 limits, but the lengths have 2"),
        (LENGTHS, {"window": 7}, "window=7 cannot fill a batch of 8"),
        (LENGTHS, {"window": 9, "step_size": 9}, "a stream has no step_size"),
        (LENGTHS, {"quadratic": 0}, "quadratic must be above zero"),
        (LENGTHS, {"estimate_from": 0}, "estimate_from must be at least 1"),
    ],
)
def test_bad_arguments(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        tune(lengths, 8, **options)


def test_the_sweep_and_the_stated_rule():
    result = tune(LENGTHS, 8)
    windows = [f"bucket, window={8 * batches}" for batches in (2, 5, 10, 20, 50)]
    names = ["random", "steps, step_size=8", *windows, "bucket", "bucket, least padding"]
    assert [t.name for t in result.trials] == names
    assert result.recommended == result.trials[1]
    assert "unpad(model)" in result.rule


def test_a_limit_adds_budgets_and_packing():
    result = tune(LENGTHS, 8, max_tokens=300)
    assert [trial.kind for trial in result.trials[-2:]] == ["budget", "packing"]
    assert result.recommended.options == {"max_tokens": 300, "oversize": "alone", "step_size": 8}
    assert result.oversize == (LENGTHS > 300).sum() > 0


@pytest.mark.parametrize("lengths", [[5], [0, 0, 0], [7] * 500])
def test_equal_lengths_need_no_bucketing(lengths):
    assert tune(lengths, 4).recommended.waste == 0
