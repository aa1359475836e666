import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omniloader.sampling.canonical import (
    build_canonical_group_batch_sampler,
    build_canonical_mimo_data_loader,
    canonical_grid_size,
    covered_canonical_groups,
)
from tests.helpers import flat

DEFAULTS = {
    "dataloader_type": "cyclic",
    "dataset": range(14),
    "consumed_samples": 0,
    "micro_batch_size": 4,
    "grid_size": 2,
    "groups": [0, 1],
    "data_sharding": False,
}


def build(**options):
    return build_canonical_group_batch_sampler(**DEFAULTS | options)


def loader(dataset, **options):
    fixed = {"drop_last": True, "num_workers": 0, "pin_memory": False, "persistent_workers": True}
    return build_canonical_mimo_data_loader(dataset, collate_fn=list, **fixed | options)


# Recorded from Megatron Bridge (067f987df, torch 2.13): two passes over one sampler.
@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, [[8, 5, 0, 9, 7, 2, 4, 10, 3, 11, 1, 6], [1, 6, 4, 8, 11, 5, 0, 3, 2, 10, 9, 7]]),
        (
            {"data_sharding": True},
            [[2, 5, 8, 11, 3, 0, 9, 6, 1, 4, 7, 10], [1, 5, 7, 11, 2, 0, 8, 6, 3, 4, 9, 10]],
        ),
        ({"dataloader_type": "single"}, [list(range(12))] * 2),
    ],
)
def test_megatrons_orders(options, passes):
    sampler = build(**options)
    assert [flat(sampler), flat(sampler)] == passes
    assert len(sampler) == 12


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.sampled_from(["single", "cyclic"]),
    st.booleans(),
    st.data(),
)
def test_every_module_reads_one_global_micro_batch(sizes, kind, sharding, data):
    size = canonical_grid_size(sizes) * data.draw(st.integers(1, 2))
    dataset = range(data.draw(st.integers(size, 5 * size)))
    total = len(dataset) // size * size
    valid = st.integers(0, total - 1) if kind == "single" else st.integers(0, 12).map(size.__mul__)
    consumed = data.draw(valid)
    common = {"dataloader_type": kind, "micro_batch_size": size, "data_sharding": sharding}

    def module(dp_size, consumed, passes=2):
        ranks = [
            loader(
                dataset,
                consumed_samples=consumed,
                module_dp_sizes=sizes,
                dp_rank=rank,
                dp_size=dp_size,
                **common,
            )
            for rank in range(dp_size)
        ]
        return [[flat(step) for step in zip(*ranks, strict=True)] for _ in range(passes)]

    first, second = expected = module(1, consumed)
    assert all(module(dp_size, consumed) == expected for dp_size in sizes)
    assert all(len(batch) == size for batch in first + second)
    if kind == "cyclic":
        assert sorted(flat(second)) == list(range(total))
        unbroken = flat(module(1, 0, passes=consumed // total + 2))
        assert first + second == unbroken[consumed // size :]
    else:
        assert first == second
        assert flat(first) == list(range(consumed, total - (total - consumed) % size))


@pytest.mark.parametrize("sharding", [False, True])
def test_a_rank_draws_the_permutation_once(sharding):
    sampler = build(
        dataset=range(64), micro_batch_size=8, grid_size=8, groups=range(8), data_sharding=sharding
    )
    draws = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            draws.append(func is torch.randperm)
            return func(*args, **kwargs or {})

    with Watch():
        list(sampler), list(sampler)
    assert sum(draws) == 2


def test_no_dataset_gives_no_loader():
    options = {"consumed_samples": 0, "dataloader_type": "single", "micro_batch_size": 2}
    assert (
        loader(None, module_dp_sizes=[1], dp_rank=0, dp_size=1, data_sharding=False, **options)
        is None
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build(drop_last=False), "drop_last"),
        (lambda: build(dataloader_type="batch"), "dataloader_type"),
        (lambda: build(dataset=range(3)), "fewer than"),
        (lambda: build(micro_batch_size=3), "divisible"),
        (lambda: build(consumed_samples=2), "multiple of"),
        (lambda: build(consumed_samples=12, dataloader_type="single"), "leaves none"),
        (lambda: build(groups=[0, 2]), "groups"),
        (lambda: build(groups=[1, 1]), "groups"),
        (lambda: canonical_grid_size([]), "empty"),
        (lambda: covered_canonical_groups(0, 4, 6), "divisible"),
        (lambda: covered_canonical_groups(2, 2, 6), "dp_rank"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
