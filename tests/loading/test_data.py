"""What goes into a `Loader`, and the arguments that it refuses."""

from collections import Counter, UserDict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import omniloader as ol
from omniloader import Budget, Loader, Packs
from tests.helpers import flat
from tests.loading.common import ids, rows, shards

TOKENS = [[5, 6, 7], [1], [8, 9], [2, 3, 4, 5]]


class Tokens(Dataset):
    def __len__(self):
        return len(TOKENS)

    def __getitem__(self, index):
        return {"input_ids": torch.tensor(TOKENS[index]), "name": f"text {index}"}


class Flowing(IterableDataset):
    def __iter__(self):
        return ({"input_ids": np.array(tokens, np.uint16)} for tokens in TOKENS)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "data",
    [
        TOKENS,
        [{"input_ids": tokens} for tokens in TOKENS],
        UserDict(input_ids=TOKENS, attention_mask=[[1] * len(tokens) for tokens in TOKENS]),
        Tokens(),
        Flowing(),
    ],
    ids=["token lists", "dicts", "columns", "dataset", "iterable dataset"],
)
def test_data_goes_in_as_it_is(data, workers):
    loader = Loader(data, batch_size=2, pad_id=-1, num_workers=workers)
    batches = list(loader)
    assert len(list(loader.dataset)) == len(TOKENS)
    assert sorted(sorted(batch["input_ids"].tolist()) for batch in batches) == [
        [[1, -1], [8, 9]],
        [[2, 3, 4, 5], [5, 6, 7, -1]],
    ]
    assert all((batch["attention_mask"] == (batch["input_ids"] >= 0)).all() for batch in batches)


def test_the_only_sequence_is_measured_and_several_are_listed():
    audio = [{"audio": torch.ones(n, 2), "speaker": n} for n in (9, 1, 8, 2)]
    assert sorted(batch["audio"].shape[1] for batch in Loader(audio, batch_size=2)) == [2, 9]
    assert len(Loader(TensorDataset(torch.ones(5, 3), torch.ones(5)), Budget(6))) == 3
    with pytest.raises(ValueError, match=r"sequences \['source', 'target'\]"):
        Loader([{"source": [1], "target": [2]}], batch_size=1)


@pytest.mark.parametrize("length", ["n", lambda row: row["n"], np.array([9, 1, 8, 2])])
def test_length_is_a_key_a_function_or_an_array(length):
    data = [{"id": i, "n": n} for i, n in enumerate([9, 1, 8, 2])]
    assert sorted(Loader(data, None, length, batch_size=2, collate_fn=ids)) == [[1, 3], [2, 0]]


@pytest.mark.parametrize("form", ["key", "function", "array"])
def test_rules_are_keys_functions_or_arrays(form):
    data = [row | {"group": row["id"] % 6 // 2, "pair": row["id"] // 2} for row in rows(48)]

    def batches(rule, key):
        forms = {"key": key, "function": lambda row: row[key], "array": [r[key] for r in data]}
        loader = Loader(data, batch_size=4, collate_fn=list, **{rule: forms[form]})
        return [Counter(row[key] for row in batch) for batch in loader]

    assert all(len(keys) == 1 for keys in batches("group_by", "group"))
    assert all(set(keys.values()) == {2} for keys in batches("together", "pair"))
    assert all(set(keys.values()) == {1} for keys in batches("apart", "pair"))


def test_an_omniloader_and_its_sampler_go_in_as_they_are():
    schema = ol.DatasetSchema([ol.TensorSpec("text", time_dim=8, dtype="int64")])
    sources = [[{"text": [mark] * (1 + i % 8)} for i in range(n)] for mark, n in [(1, 90), (2, 10)]]
    dataset = ol.OmniLoader(sources, [schema, schema], pad_features=False)
    sampler = dataset.make_sampler(ol.TemperatureStrategy(dataset.dataset_sizes, 2.0))
    loader = Loader(dataset, Budget(32), sampler=sampler)
    for epoch in range(2):
        served = list(loader.with_indices())
        assert Counter(flat(each for each, _ in served)) == Counter(
            sampler.strategy.epoch_indices(epoch)
        )
        assert all((batch["text_mask"] == (batch["text"] > 0)).all() for _, batch in served)


class Batched(Dataset):
    """It can be read only in batches, and it tells its epoch."""

    epoch = None

    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return [{"input_ids": [1] * (1 + i), "epoch": self.epoch} for i in indices]

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_getitems_is_used_and_set_epoch_reaches_the_workers(options):
    dataset = Batched()
    loader = Loader(dataset, batch_size=2, pad_id=0, **options)
    for epoch in range(3):
        assert flat(batch["epoch"].tolist() for batch in loader) == [epoch] * 8
        assert dataset.epoch == epoch


def test_pieces_are_read_in_batches_too():
    loader = Loader(Batched(), Packs(5, oversize="split"), collate_fn=list)
    assert sum(len(piece["input_ids"]) for piece in flat(loader)) == sum(range(9))


@pytest.mark.parametrize("sampler", [None, [0, 1]])
def test_long_samples_are_split_or_truncated(sampler):
    data = [{"input_ids": [1, 2, 3, 4, 5, 6, 7]}, {"input_ids": [8]}]

    def pieces(oversize):
        loader = Loader(data, Packs(4, oversize=oversize), sampler=sampler, collate_fn=list)
        pairs = flat(zip(*each, strict=True) for each in loader.with_indices())
        counts = [loader.counts[0][name] for name in ("samples", "tokens", "skipped")]
        return sorted((index, piece["input_ids"]) for index, piece in pairs), counts

    assert pieces("split") == ([(0, [1, 2, 3, 4]), (0, [5, 6, 7]), (1, [8])], [2, 8, 0])
    with pytest.warns(UserWarning, match="truncating 1 samples"):
        assert pieces("truncate") == ([(0, [1, 2, 3, 4]), (1, [8])], [2, 5, 3])
    with pytest.warns(UserWarning, match="skipping 1 samples"):
        assert pieces("skip") == ([(1, [8])], [1, 1, 7])
    with pytest.raises(ValueError, match="index 0 has length 7"):
        pieces("error")


def test_a_none_sample_can_be_measured():
    with pytest.warns(UserWarning, match="index 0 is None"):
        (batch,) = Loader(
            [None, {"x": [1], "k": 1}, {"x": [2, 3], "k": 2}], batch_size=3, apart="k"
        )
    assert sorted(batch["x"].tolist()) == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rows(9), {"policy": None}, "either a policy"),
        (rows(9), {"batch_size": 2}, "either a policy"),
        (rows(9), {"policy": 32}, "did you mean batch_size=32"),
        (rows(9), {"policy": Packs(40)}, "causal"),
        (rows(9), {"length": [1, 2]}, "2 lengths for 9 samples"),
        (rows(9), {"length": "tokens"}, "no key 'tokens'"),
        (rows(9), {"group_by": "language"}, "group_by failed at index 0"),
        (rows(9), {"collate_fn": list, "pad_id": 0}, "pad_id cannot be used with a collate_fn"),
        (rows(9), {"num_readers": 1}, "num_readers cannot be used on indexed data"),
        (rows(9), {"drop_last": True}, "no drop_last"),
        (rows(9), {"pin_memry": True}, "pin_memry"),
        (rows(9), {"same_group": True}, "group_by"),
        (rows(9), {"tail": "pad", "step_size": 2}, "tail must be one of"),
        (rows(9), {"step_size": 2, "step_tokens": 9}, "not both"),
        (rows(9), {"step_size": 2, "grid_size": 2}, "leave out grid_size"),
        (rows(9), {"step_size": 2, "tail": "uneven"}, "leave out tail"),
        (rows(9), {"grid_size": 3, "num_replicas": 2, "rank": 0}, "multiple of num_replicas"),
        (["a text"], {}, "tokenize"),
        (shards(20), {"step_size": 2}, "grid_size"),
        (shards(20), {"sampler": range(3)}, "sampler cannot be used on a stream"),
        (shards(20), {"together": "id"}, "together cannot be used on a stream"),
        (shards(20), {"length": [1, 2]}, "length must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(data, **{"policy": Budget(48)} | options)


def test_misuses_name_their_cause(monkeypatch):
    with pytest.warns(UserWarning, match="padded already"):
        Loader({"input_ids": [[5, 6], [7, 0]], "attention_mask": [[1, 1], [1, 0]]}, Budget(4))
    loader = Loader(rows(9), Budget(48), pad_id=0)
    with pytest.raises(TypeError, match="cannot be the dataset of a DataLoader"):
        list(DataLoader(loader))
    with pytest.raises(TypeError, match=r"loader\.steps"):
        iter(loader.replace(step_size=4))
    with pytest.raises(ValueError, match="needs pad_id"):
        list(loader.replace(pad_id=None))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="no process group"):
        list(loader)
    assert list(loader.replace(num_replicas=1))


def test_two_loaders_over_one_dataset_each_get_their_own_epoch():
    training = Loader(Batched(), batch_size=2, pad_id=0)
    validation = training.replace()
    training.set_epoch(5)
    for batch in training:
        assert batch["epoch"].tolist() == [5, 5]
        assert next(iter(validation.replace()))["epoch"].tolist() == [0, 0]


def test_copies_are_kept_apart_as_far_as_they_can_be():
    data = rows(200)
    few = Loader(data, batch_size=4, sampler=[*range(200), *[7] * 40], collate_fn=ids)
    assert max(batch.count(7) for batch in few) == 1
    many = list(few.replace(sampler=[*range(200), *[7] * 200]))
    assert set(map(len, many)) == {4}
    assert many.count([7] * 4) <= 6  # by chance a sixteenth of the 100, and when sorted 48


def test_a_none_sample_is_no_group_of_its_own():
    data = [None if i == 2 else {"input_ids": [1], "g": i % 2} for i in range(24)]
    loader = Loader(data, Budget(3), group_by="g", same_group=True, grid_size=2, collate_fn=len)
    with pytest.warns(UserWarning, match="is None"):
        assert sum(loader) == 23
