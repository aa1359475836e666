from itertools import combinations

import numpy as np
import pytest

from omniloader import DistributedBatchSampler, padding_report, tune
from tests.helpers import at_epoch, padded_size

LENGTHS = np.random.RandomState(0).lognormal(4, 0.7, 900).astype(int)


@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"max_tokens": 300}, {"ranks": 4}])
def test_the_printed_code_gives_the_printed_figures(options):
    result, names = tune(LENGTHS, 8, **options), {"lengths": LENGTHS}
    assert result.code in str(result)
    exec(result.code, names)
    sampler, best, count = names["batch_sampler"], result.recommended, options.get("ranks", 1)
    inner = getattr(sampler, "batch_sampler", sampler)
    ranks = (
        [DistributedBatchSampler(inner, count, r) for r in range(count)] if count > 1 else [inner]
    )

    def batches(epoch):
        return [batch for rank in ranks for batch in at_epoch(rank, epoch)]

    first, second = (
        {pair for b in batches(e) for pair in combinations(sorted(b), 2)} for e in (0, 1)
    )
    report = padding_report(batches(0), LENGTHS)
    assert (best.num_batches, best.largest_batch) == (report.num_batches, report.costliest_size)
    assert (best.waste, best.repeat_rate) == pytest.approx(
        (report.waste, len(first & second) / len(first))
    )
    if count > 1:
        costs = np.reshape([padded_size([batch], LENGTHS) for batch in batches(0)], (count, -1))
        assert best.wait == pytest.approx(1 - costs.mean() / costs.max(axis=0).mean())


def test_the_sweep_and_the_stated_rule():
    result = tune(LENGTHS, 8)
    assert [t.options["bucket_multiplier"] for t in result.trials] == [
        1,
        2,
        5,
        10,
        20,
        50,
        100,
        None,
    ]
    close = [t for t in result.trials if t.waste <= result.trials[-1].waste + 0.03]
    assert "within 3 points" in result.rule
    assert result.recommended == close[0] != result.trials[-1]


def test_a_limit_adds_budgets_and_packing():
    result = tune(LENGTHS, 8, max_tokens=300)
    assert (result.recommended.kind, result.trials[-1].kind) == ("budget", "packing")
    assert result.oversize == (LENGTHS > 300).sum() > 0


@pytest.mark.parametrize("lengths", [[5], [0, 0, 0], [7] * 500])
def test_equal_lengths_need_no_bucketing(lengths):
    assert tune(lengths, 4).recommended.waste == 0
