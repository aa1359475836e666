"""Steps train exactly as random batching does."""

import warnings
from itertools import islice, product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.parallel import DistributedDataParallel

import omniloader as ol
from omniloader import Buckets, Budget, Loader, Packs
from tests.helpers import chunks, flat, some_lengths
from tests.loading.common import POLICIES, ids, rows, shards
from tests.ranks import on_ranks

SIZE, STEP, VOCABULARY = 49, 12, 11  # the last step has one sample
MEANS = ("samples", "labels", "next_tokens", "function")


def dataset():
    """Some samples are None, and so many have no target that some micro-batches have none."""
    random, data = np.random.RandomState(0), []
    for i, length in enumerate(some_lengths(SIZE).tolist()):
        tokens = random.randint(1, VOCABULARY, length).tolist()
        labels = [-100] * length if length > 13 else [-100] * (length // 3) + tokens[length // 3 :]
        data.append(None if i % 10 == 3 else {"input_ids": tokens, "labels": labels})
    return data


def new_model():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(VOCABULARY, 6), torch.nn.Tanh(), torch.nn.Linear(6, VOCABULARY)
    return torch.nn.Sequential(*layers).double()


def odd_labels(batch):
    return (batch["labels"] % 2 == 1).sum()


def mean_loss(model, batch, mean):
    logits, labels = model(batch["input_ids"]), batch["labels"]
    if mean == "samples":
        errors = logits.square().sum(dim=2)
        if "attention_mask" in batch:
            return (errors * batch["attention_mask"]).sum(dim=1).sqrt().mean()
        sample_of = (batch["position_ids"][0] == 0).cumsum(0) - 1
        return (errors @ one_hot(sample_of).double()).sqrt().mean()
    if mean == "next_tokens":
        logits, labels = logits[:, :-1], labels[:, 1:]
    if mean == "function":
        labels = labels.where(labels % 2 == 1, -100)
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def plain_weights(mean):
    """Two epochs of random padded batches, with no part of Loader."""
    data, model = dataset(), new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    order = ol.ShuffledSampler(SIZE)
    collate = ol.DynamicCollator(masks={"input_ids": "attention_mask"}, skip_none=True)
    for epoch in range(2):
        order.set_epoch(epoch)
        for indices in chunks(list(order), STEP):
            batch = collate([data[i] for i in indices])
            if batch and not (loss := mean_loss(model, batch, mean)).isnan():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return [each.detach() for each in model.parameters()]


def counted_all_reduce(reductions, bucket):
    reductions.append(bucket.index())
    return allreduce_hook(None, bucket)


def train(mean, policy, wrap=DistributedDataParallel, saved=None, stop=None, **options):
    warnings.filterwarnings("ignore", "the sample at index")
    model = wrap(inner := new_model())
    optimizer, reductions = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9), []
    if wrap is DistributedDataParallel:
        model.register_comm_hook(reductions, counted_all_reduce)
    causal = mean == "next_tokens"
    loader = Loader(dataset(), policy, step_size=STEP, pad_id=0, causal=causal, **options)
    parts = {"model": inner, "optimizer": optimizer, "loader": loader}
    for name, state in (saved or {}).items():
        parts[name].load_state_dict(state)
    loops = (
        loader.steps(odd_labels if mean == "function" else mean, model)
        for _ in range(loader.epoch, 2)
    )
    weights = []
    for step in islice((step for loop in loops for step in loop), stop):
        for batch, weight in step:
            (mean_loss(model, batch, mean) * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.append([weight for _, weight in step])
        saved = {name: part.state_dict() for name, part in parts.items()}
    assert len(reductions) == len(weights) * (wrap is DistributedDataParallel)
    if wrap is not DistributedDataParallel:
        return [each.full_tensor().detach() for each in inner.parameters()], weights, None
    return [each.detach() for each in inner.parameters()], weights, saved


needs_fsdp2 = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="needs a newer torch")


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fsdp.fully_shard(model[2], mesh=mesh)
    return fsdp.fully_shard(model, mesh=mesh)


def train_all(wrap):
    cases = product(MEANS, [Buckets(2), Budget(24), Packs(24)])
    return [(mean, *train(mean, policy, wrap)[:2]) for mean, policy in cases]


@pytest.mark.parametrize(
    ("size", "wrap"),
    [
        *((size, DistributedDataParallel) for size in (1, 2, 3, 5)),
        pytest.param(2, with_fsdp, marks=needs_fsdp2),
    ],
)
@pytest.mark.processes
def test_the_weights_are_those_of_random_batching(size, wrap):
    expected, results = (
        {mean: plain_weights(mean) for mean in MEANS},
        on_ranks(size, train_all, wrap),
    )
    for mean, parameters, weights in flat(results):
        torch.testing.assert_close(parameters, expected[mean], rtol=0, atol=1e-9)
        assert size > 3 or max(map(len, weights)) > 1
    assert (0 in flat(flat(weights for _, _, weights in flat(results)))) == (size > 1)


def resumed(policy, saved, stop, options):
    return train("next_tokens", policy, saved=saved, stop=stop, **options)


@pytest.mark.processes
def test_they_are_the_same_across_changes_of_ranks_and_policy():
    saved = None
    for size, policy, stop, options in [
        (4, Budget(48), 2, {}),
        (3, Budget(24), 4, {"num_workers": 2}),
        (1, Packs(30), None, {}),
    ]:
        parameters, _, saved = on_ranks(size, resumed, policy, saved, stop, options)[0]
    torch.testing.assert_close(parameters, plain_weights("next_tokens"), rtol=0, atol=1e-9)


def steps_of_a_grid():
    loaders = (
        Loader(data, Budget(48), grid_size=6, collate_fn=ids) for data in (rows(99), shards(99))
    )
    return [[list(step) for step in loader.steps("samples")] for loader in loaders]


@pytest.mark.processes
def test_without_a_step_size_a_step_is_the_grids_batches():
    for kind, alone in enumerate(steps_of_a_grid()):
        assert sorted(flat(batch for batch, weight in flat(alone) if weight)) == list(range(99))
        for step in alone:
            total = sum(len(batch) for batch, _ in step)
            assert [weight for _, weight in step] == [len(batch) / total for batch, _ in step]
        ranks = [each[kind] for each in on_ranks(2, steps_of_a_grid)]
        joined = [[(b, w / 2) for b, w in flat(step) if w] for step in zip(*ranks, strict=True)]
        assert list(map(sorted, joined)) == list(map(sorted, alone))


def step_indices(loader):
    return [sorted(step.indices) for step in loader.steps("samples")]


@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=40),
    st.sampled_from(["step_size", "step_tokens"]),
    st.integers(1, 50),
    st.integers(1, 3),
    st.sampled_from(["split", "drop"]),
    st.sampled_from([Budget(60, oversize="alone"), Packs(60), Buckets(3)]),
)
def test_a_step_is_the_next_samples_of_the_order(lengths, unit, limit, group, tail, policy):
    group, order = min(group, 2), list(ol.ShuffledSampler(len(lengths)))
    units = [list(range(i, min(i + group, len(lengths)))) for i in order if i % group == 0]
    size = len if unit == "step_size" else lambda step: sum(lengths[i] for i in step)
    expected = [[]]
    for each in units:
        step = expected[-1]
        ends = size(step) >= limit if unit == "step_size" else step and size(step + each) > limit
        expected[-1:] = [step, each] if ends else [step + each]
    if tail == "drop" and size(expected[-1]) < limit:
        expected.pop()
    together = [i // group for i in range(len(lengths))] if group > 1 else None
    options = {unit: limit, "tail": tail, "together": together, "collate_fn": list}
    loader = Loader(range(len(lengths)), policy, lengths, **options)
    assert len(loader) == len(expected)
    if expected:
        assert step_indices(loader) == list(map(sorted, expected))
    else:
        with pytest.raises(ValueError, match="has no step"):
            step_indices(loader)


@pytest.mark.parametrize("size", [{"step_size": 20_000}, {"step_tokens": 70_001}])
def test_steps_do_not_depend_on_how_much_is_read_at_once(size):
    lengths = some_lengths(50_000)
    lengths[lengths >= 19] += 180  # some just fit, and some are one too long
    with pytest.warns(UserWarning, match="skipping"):
        loader = Loader(range(50_000), Packs(199, oversize="skip"), lengths, collate_fn=len, **size)
    kept = np.array([i for i in ol.ShuffledSampler(50_000) if lengths[i] < 200])
    weights = np.ones(len(kept)) if "step_size" in size else lengths[kept]
    for indices in step_indices(loader):
        end = weights.cumsum().searchsorted(*size.values(), "right")
        assert indices == sorted(kept[:end])
        kept, weights = kept[end:], weights[end:]
    assert (len(kept), loader.counts[0]["skipped"]) == (0, 200 * (lengths == 200).sum())


def test_steps_work_with_a_sampler_fields_a_cost_and_rules():
    lengths, groups = some_lengths(120).reshape(60, 2), np.arange(60) % 2
    sampler = ol.OmniSampler(ol.TemperatureStrategy([50, 10], 3.0))
    policy = Budget(cost=lambda each: each.prod(axis=1), max_cost=800)
    rules = {"group_by": groups, "apart": "copies"}
    loader = Loader(
        range(60), policy, lengths, sampler=sampler, step_size=16, collate_fn=list, **rules
    )
    steps = list(loader.steps("samples"))
    assert [sorted(step.indices) for step in steps] == list(map(sorted, chunks(list(sampler), 16)))
    for batch, _ in flat(steps):
        assert len(batch) * lengths[batch].max(axis=0).prod() <= 800
        assert (len(set(groups[batch])), len(set(batch))) == (1, len(batch))


def test_a_billion_samples_begin_and_resume_with_no_step_cut_in_vain():
    cut = []

    def cost(lengths):
        cut.append(len(lengths))
        return lengths

    lengths, policy = np.broadcast_to(np.uint16(5), 10**9), Budget(cost=cost, max_cost=100)
    loader = Loader(range(10**9), policy, lengths, step_size=64, window=1000, collate_fn=list)
    cut.clear()
    assert (len(loader), cut) == (10**9 // 64, [])
    steps = loader.steps("samples")
    first = [list(next(steps)) for _ in range(3)]
    fresh = loader.replace()
    cut.clear()
    fresh.load_state_dict(loader.state_dict())
    assert not cut
    assert list(next(fresh.steps("samples"))) == list(next(steps)) != first[0]


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_the_state_is_before_a_step_until_its_last_micro_batch(policy):
    loader = Loader(rows(60), policy, step_size=20, collate_fn=ids, num_workers=2)
    seen = []
    for step in loader.steps("samples"):
        states = [loader.state_dict(), *(loader.state_dict() for _ in step)]
        assert all(state == states[0] for state in states[:-1])
        seen.append((len(step) > 1, states[-1]["step"], states[-1]["finished"]))
    assert seen == [(True, 1, False), (True, 2, False), (True, 0, True)]


def test_a_step_is_a_mean_over_targets_and_one_without_any_is_passed_over():
    labels = [[4], [-100] * 3, [0, 0, 0], [-100], [-100], [-100]]
    data = [{"input_ids": [1] * len(each), "labels": each} for each in labels]
    loader = Loader(data, Budget(3), step_size=3, shuffle=False, pad_id=0)
    with pytest.warns(UserWarning, match="a step has no target"):
        (step,) = loader.steps("labels")
    assert sum(batch["labels"].float().mean() * weight for batch, weight in step) == 1
    assert (step.targets, loader.counts[0]["empty_steps"], loader.epoch) == (4, 1, 1)


def test_steps_say_what_they_cannot_count():
    loader = Loader(rows(9), Budget(48), pad_id=0)
    with pytest.raises(ValueError, match="mean_over must be one of"):
        loader.steps("tokens")
    with pytest.raises(ValueError, match="causal=True"):
        next(loader.steps("labels"))
    with pytest.raises(RuntimeError, match="process group is missing"):
        loader.replace(num_replicas=2, rank=0).steps("samples")
    with pytest.raises(ValueError, match="uneven"):
        loader.replace(num_replicas=2, rank=0, tail="uneven").steps("samples")


@pytest.mark.filterwarnings("ignore:truncating")
@pytest.mark.parametrize("options", [{}, {"window": 100}, {"sampler": range(5000)}])
def test_truncation_changes_no_step(options):
    options |= {"step_size": 1000, "collate_fn": ids}
    expected = step_indices(Loader(rows(5000), Packs(99), **options))
    first, second = (Loader(rows(5000), Packs(n, oversize="truncate"), **options) for n in (9, 12))
    first.skip(2)
    second.load_state_dict(first.state_dict())
    assert (len(second), step_indices(second), step_indices(first)) == (5, *[expected[2:]] * 2)
