"""Hugging Face's own objects go into a Loader as they are."""

import datasets
import pytest
from transformers import AutoTokenizer

from omniloader import Budget, Loader, sequence_lengths
from tests.helpers import flat
from tests.loading.common import rows


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["plain", "torch", "shuffled", "iterable"])
def test_a_dataset(kind, workers):
    data = datasets.Dataset.from_list([row | {"topic": "ab"[row["id"] % 2]} for row in rows(40)])
    data = {
        "plain": data,
        "torch": data.with_format("torch"),
        "shuffled": data.shuffle(seed=0),
        "iterable": data.to_iterable_dataset(num_shards=3),
    }[kind]
    batches = list(Loader(data, Budget(48), pad_id=0, group_by="topic", num_workers=workers))
    assert sorted(flat(batch["id"].tolist() for batch in batches)) == list(range(40))
    for batch in batches:
        assert batch["input_ids"].numel() <= 48
        assert len(set(batch["topic"])) == 1
        assert batch["input_ids"].equal((batch["id"][:, None] + 1) * batch["attention_mask"])


def test_a_dict_of_splits_is_refused():
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        Loader(datasets.DatasetDict(train=datasets.Dataset.from_list(rows(4))), Budget(48))


def test_a_tokenizers_output():
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    columns = tokenizer(["one", "one two three", "one two", "a b c d e", "two"])
    assert sequence_lengths(columns, "input_ids").tolist() == [3, 5, 4, 7, 3]
    loader = Loader(columns, Budget(12), pad_id=tokenizer.pad_token_id)
    assert loader.map(lambda batch: batch["attention_mask"].sum(dim=1)) == [3, 5, 4, 7, 3]
