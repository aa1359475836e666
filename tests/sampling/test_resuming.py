import io
import json
from itertools import islice, product

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from omniloader import (
    DistributedBatchSampler,
    FixedWeightStrategy,
    LengthBucketBatchSampler,
    NativeLength,
    OmniSampler,
    PackingBatchSampler,
    ShuffledSampler,
    SubsampleConfig,
    TieredLength,
    TokenBudgetBatchSampler,
)
from tests.helpers import ROOT, SAMPLERS, at_epoch, flat, seek_planner_1, some_lengths

LENGTHS = some_lengths(20)
EPOCHS = 3
STREAMS = {
    "shuffled": lambda: ShuffledSampler(20),
    "exhaust": lambda: OmniSampler(
        FixedWeightStrategy(
            [14, 6], epoch_size=18, subsample=[SubsampleConfig(policy="exhaust")] * 2
        )
    ),
    "random": lambda: RandomSampler(range(20)),
}
WORKERS = {
    "0": {},
    "2": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
# Starting workers is slow, so each way of running them meets one sampler.
SETUPS = [
    *product([DataLoader, StatefulDataLoader], SAMPLERS, STREAMS, ["0"]),
    pytest.param(DataLoader, "distributed", "random", "2", marks=pytest.mark.processes),
    pytest.param(DataLoader, "budget", "exhaust", "persistent", marks=pytest.mark.processes),
    pytest.param(StatefulDataLoader, "packing", "shuffled", "2", marks=pytest.mark.processes),
]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def five_batches(stream=None, lengths=LENGTHS, batch_size=4, **options):
    return LengthBucketBatchSampler(stream or range(20), lengths, batch_size, **options)


def state_after(sampler, count):
    list(islice(sampler, count))
    return sampler.state_dict()


def restored(sampler, state):
    sampler.load_state_dict(json.loads(json.dumps(state)))
    return sampler


@pytest.mark.parametrize(("loader_class", "name", "stream", "workers"), SETUPS)
def test_restoring_twice_at_every_position_equals_an_unbroken_run(
    loader_class, name, stream, workers
):
    def run(checkpoint=None):
        """Yield each batch, and None after each epoch, with the checkpoint to resume from there."""
        torch.manual_seed(0 if checkpoint is None else 1)  # a new process has another seed
        sampler = SAMPLERS[name](STREAMS[stream](), LENGTHS)
        loader = loader_class(range(20), batch_sampler=sampler, collate_fn=list, **WORKERS[workers])
        is_stateful = loader_class is StatefulDataLoader
        if checkpoint:
            (loader if is_stateful else sampler).load_state_dict(checkpoint["state"])

        def save(epoch, consumed):
            state = loader.state_dict() if is_stateful else sampler.state_dict(consumed)
            return stored({"epoch": epoch, "state": state})

        for epoch in range(checkpoint["epoch"] if checkpoint else 0, EPOCHS):
            sampler.set_epoch(epoch)
            for i, batch in enumerate(loader):
                yield batch, save(epoch, i + 1)
            yield None, save(epoch + 1, None)

    def batches(events):
        return [batch for batch, _ in events if batch]

    unbroken = list(run())
    for at, (_, checkpoint) in enumerate(unbroken):
        if checkpoint["epoch"] == 2 and unbroken[at - 1][1]["epoch"] == 2:
            break
        first = list(islice(run(checkpoint), 2))
        assert batches([*first, *run(first[-1][1])]) == batches(unbroken[at + 1 :]), at


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}], ids=str)
@pytest.mark.parametrize("when", ["last batch", "after the loop"])
@pytest.mark.parametrize("requested", [None, 0, 1])
def test_stateful_loader_at_an_epochs_end(workers, when, requested):
    def build():
        return StatefulDataLoader(
            range(20), batch_sampler=five_batches(), collate_fn=list, **workers
        )

    loader = build()
    states = [stored(loader.state_dict()) for _ in loader]
    state, loader = states[-1] if when == "last batch" else loader.state_dict(), build()
    loader.load_state_dict(state)
    if requested is not None:
        loader.batch_sampler.set_epoch(requested)
    if requested == 0 or (requested, when) == (None, "last batch"):
        assert list(loader) == []  # the loop was saved within epoch 0, and so runs that again
    if requested != 0:
        assert list(loader) == at_epoch(five_batches(), 1)


def test_the_offset_applies_once_and_len_stays_whole():
    sampler = restored(five_batches(), state_after(five_batches(), 3))
    iter(sampler)
    assert len(sampler) == 5
    passes, twin = [list(sampler) for _ in range(3)], five_batches()
    assert list(map(len, passes)) == [2, 5, 5]
    assert flat(passes) == flat(at_epoch(twin, epoch) for epoch in range(3))[3:]


def test_a_second_resume_goes_on():
    def build():
        return five_batches(batch_size=2)

    state = state_after(build(), 3)
    assert restored(build(), state).state_dict() == state
    state = state_after(restored(build(), state), 2)
    assert next(iter(restored(build(), state))) == list(build())[5]


@pytest.mark.parametrize(
    "stream", [lambda: range(20), STREAMS["shuffled"], lambda: DistributedSampler(range(20), 1, 0)]
)
@pytest.mark.parametrize("taken", [5, 6], ids=["inside the loop", "after it"])
def test_the_epoch_after_a_finished_one_is_whole_under_any_settings(stream, taken):
    state = state_after(five_batches(stream()), taken)
    sampler = restored(five_batches(stream(), LENGTHS + 1, 3), state)
    assert (sampler.epoch, sampler.state_dict()) == (1, state)
    assert list(sampler) == at_epoch(five_batches(stream(), LENGTHS + 1, 3), 1)
    assert at_epoch(restored(sampler, state), 0) == []


@pytest.mark.parametrize("stream", ["shuffled", "exhaust"])
def test_a_resumed_run_goes_on_without_set_epoch(stream):
    def build():
        return five_batches(STREAMS[stream]())

    saving = build()
    list(saving)
    sampler = restored(build(), state_after(saving, 3))
    assert [list(sampler), list(sampler)] == [at_epoch(build(), 1)[3:], at_epoch(build(), 2)]


def test_a_request_made_on_the_stream_counts():
    stream = ShuffledSampler(20)
    sampler = five_batches(stream)
    stream.set_epoch(0)
    assert list(restored(sampler, state_after(five_batches(ShuffledSampler(20)), 5))) == []


def test_no_skipped_sample_is_read():
    class Watched:
        def __getitem__(self, index):
            read.append(index)
            return index

    def build():
        return LengthBucketBatchSampler(ShuffledSampler(2000), some_lengths(2000), 2)

    read = []
    list(DataLoader(Watched(), batch_sampler=restored(build(), state_after(build(), 900))))
    assert read == flat(list(build())[900:])


def test_consumed_cannot_exceed_what_was_served():
    sampler = restored(five_batches(), state_after(five_batches(), 3))
    next(iter(sampler))
    with pytest.raises(ValueError, match="count from 0 in every loop"):
        sampler.state_dict(consumed=4)


def on_ranks(count, **options):
    inner = LengthBucketBatchSampler(ShuffledSampler(24), some_lengths(24), 2)
    return [
        DistributedBatchSampler(inner, count, r, **{"grid_size": 6} | options) for r in range(count)
    ]


@pytest.mark.parametrize("concatenate", [False, True])
def test_the_world_size_may_change_between_steps(concatenate):
    states = [state_after(rank, 3) for rank in on_ranks(2)]
    assert states[0] == states[1]
    ranks = [restored(rank, states[0]) for rank in on_ranks(3, concatenate=concatenate)]
    rest = flat(list(on_ranks(1)[0])[6:])
    assert ranks[0].step_totals(np.arange(24)).tolist() == [sum(rest)]
    assert flat(flat(ranks)) == rest


def test_within_a_step_it_may_not():
    state = state_after(on_ranks(2)[0], 4)
    assert list(restored(on_ranks(2)[1], state)) == list(on_ranks(2)[1])[4:]
    with pytest.raises(ValueError, match="same world size"):
        restored(on_ranks(3)[0], state)
    with pytest.raises(ValueError, match="grid_size was 6 and is now 2"):
        restored(on_ranks(2, grid_size=None)[0], state)


def test_uneven_ranks_save_one_state():
    def ranks():
        return on_ranks(5, grid_size=5, tail="uneven")

    for taken in (2, 9):
        states = [state_after(rank, taken) for rank in ranks()]
        assert states == [states[0]] * 5
        assert [len(at_epoch(restored(rank, states[0]), 0)) for rank in ranks()] == [
            taken == 2
        ] * 2 + [0] * 3


def test_state_loaded_into_the_wrapped_sampler_is_not_ignored():
    sampler = DistributedBatchSampler(
        restored(five_batches(), state_after(five_batches(), 3)), 2, 0
    )
    with pytest.raises(RuntimeError, match="wrapped batch sampler"):
        list(sampler)


def saved_in_epoch_two():
    sampler = five_batches(ShuffledSampler(20))
    sampler.set_epoch(2)
    return state_after(sampler, 2)


def check_refused(build, state, message):
    sampler, twin = build(), build()
    running = iter(sampler)
    next(running)
    before = sampler.state_dict()
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(state)
    assert sampler.state_dict() == before
    assert list(running) == list(twin)[1:]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: five_batches(ShuffledSampler(20), LENGTHS[::-1]), "lengths was"),
        (lambda: five_batches(ShuffledSampler(20), batch_size=5), "batch_size was 4 and is now 5"),
        (lambda: five_batches(ShuffledSampler(20), seed=3), "seed was 0 and is now 3"),
        (lambda: five_batches(ShuffledSampler(20, seed=1)), "the index sampler"),
        (lambda: five_batches(DistributedSampler(range(20), 1, 0)), "the index sampler"),
        (
            lambda: PackingBatchSampler(ShuffledSampler(20), LENGTHS, 40),
            "policy was 'Buckets' and is now 'Packs'",
        ),
    ],
)
def test_another_plan_is_refused_with_what_differs(build, message):
    check_refused(build, saved_in_epoch_two(), message)


def test_a_generator_that_the_saved_run_lacked_is_refused():
    def build(generator):
        return DistributedBatchSampler(five_batches(RandomSampler(range(20), generator=generator)))

    check_refused(
        lambda: build(torch.Generator()), state_after(build(None), 2), "the index sampler"
    )


def test_another_regime_is_refused():
    def build(regime):
        return TokenBudgetBatchSampler(range(20), LENGTHS, 48, regime=regime)

    check_refused(lambda: build(NativeLength(8)), state_after(build(NativeLength()), 1), "regime")


def test_truncated_foreign_and_newer_states_are_refused():
    sealed = saved_in_epoch_two()
    plan = json.loads(sealed["plan"])
    bad = [
        (sealed | change, "checksum")
        for change in ({"step": 3}, {"epoch": 1}, {"plan": json.dumps(plan | {"read": 1})})
    ]
    del plan["checksum"]  # released states have none, so the other checks must hold without it
    good = sealed | {"plan": json.dumps(plan)}
    newer = plan | {"legs": [plan["legs"][0] | {"planner": 99}]}
    bad += [
        (None, "omniloader_format"),
        ({"epoch": 2, "position": 3}, "omniloader_format"),
        (good | {"omniloader_format": 3}, "version 3"),
        (good | {"plan": json.dumps(newer)}, "planner version 99"),
        (good | {"step": -1}, "damaged"),
        (good | {"step": 6}, "damaged"),
        (good | {"epoch": "2"}, "damaged"),
        (good | {"plan": None}, "damaged"),
        (good | {"plan": good["plan"][:-9]}, "damaged"),
        (good | {"omniloader_format": 1, "plan": {"planner": 1}}, "damaged"),
        *(({k: v for k, v in good.items() if k != key}, key) for key in good),
    ]
    for key in plan:
        lacking = json.dumps({k: v for k, v in plan.items() if k != key})
        bad.append((good | {"plan": lacking}, "damaged"))
    for state, message in bad:
        check_refused(lambda: five_batches(ShuffledSampler(20)), state, message)


PINNED_LENGTHS = [7 * i * i % 23 + 1 for i in range(30)]
PINNED_FIELDS = list(zip(PINNED_LENGTHS, reversed(PINNED_LENGTHS), strict=True))
PINNED = {
    "bucket": lambda: LengthBucketBatchSampler(ShuffledSampler(30, 1), PINNED_LENGTHS, 4, 3),
    "spread": lambda: LengthBucketBatchSampler(range(30), PINNED_LENGTHS, 4, remainder="spread"),
    "fields": lambda: LengthBucketBatchSampler(ShuffledSampler(30), PINNED_FIELDS, 4),
    "torch": lambda: LengthBucketBatchSampler(RandomSampler(range(30)), PINNED_LENGTHS, 4, 2),
    "budget": lambda: TokenBudgetBatchSampler(
        STREAMS["exhaust"](), PINNED_LENGTHS, 48, regime=TieredLength([8, 16, 24]), num_batches=10
    ),
    "packing": lambda: PackingBatchSampler(ShuffledSampler(30), PINNED_LENGTHS, 31, seed=2),
    "distributed": lambda: DistributedBatchSampler(PINNED["bucket"](), 3, 1, grid_size=6),
}


@pytest.mark.parametrize("name", PINNED)
def test_format_1_opens_and_its_orders_hold(name):
    """Users' checkpoints depend on this fixture. Never regenerate it: add a migration."""
    saved = json.loads((ROOT / "tests/fixtures/state_format_1.json").read_text())[name]
    assert list(restored(PINNED[name](), saved["mid_epoch"])) == saved["rest"]
    following = restored(PINNED[name](), saved["finished"])
    if name == "distributed":  # planner 2 shuffles a step's batches among the ranks
        seek_planner_1(following, following.epoch)
    assert list(following) == saved["next_epoch"]
