"""Hugging Face's own objects go into a Loader as they are."""

import datasets
import pytest
import torch
from transformers import AutoTokenizer, Wav2Vec2Config, Wav2Vec2ForCTC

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


def test_datasets_opens_what_map_writes_of_its_stream(tmp_path):
    stream = datasets.Dataset.from_list(rows(40)).to_iterable_dataset(num_shards=3)
    loader = Loader(
        stream, Budget(48), pad_id=0, window=5, load=lambda row: row if row["id"] else None
    )
    with pytest.warns(UserWarning, match="is None"):
        loader.map(lambda batch: batch["input_ids"], to=tmp_path / "out", per_token=True)
    (tmp_path / "out/.part-0000000-0000000.parquet.draft").write_text("what a kill leaves")
    for source in (
        {"path": "parquet", "data_dir": str(tmp_path / "out")},
        {"path": str(tmp_path / "out")},
    ):
        written = datasets.load_dataset(**source, split="train", cache_dir=tmp_path / "cache")
        assert list(written["output"]) == [None, *(row["input_ids"] for row in rows(40)[1:])]


def test_a_dict_of_splits_is_refused():
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        Loader(datasets.DatasetDict(train=datasets.Dataset.from_list(rows(4))), Budget(48))


@pytest.mark.parametrize("budget", [90, 500])
def test_a_speech_model_has_the_same_loss_under_any_budget(budget):
    torch.manual_seed(0)
    layers = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "feat_extract_norm": "layer"}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**layers, **sizes, ctc_loss_reduction="sum")).eval()
    clips = [{"input_values": torch.randn(n), "labels": [5, 6][: n // 30]} for n in (30, 44, 90)]
    alone = (model(c["input_values"][None], labels=torch.tensor([c["labels"]])) for c in clips)
    batched = (model(**batch) for batch in Loader(clips, Budget(budget), "input_values"))
    torch.testing.assert_close(
        *(sum(each.loss for each in outputs) for outputs in (batched, alone))
    )


def test_a_tokenizers_output():
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    columns = tokenizer(["one", "one two three", "one two", "a b c d e", "two"])
    assert sequence_lengths(columns, "input_ids").tolist() == [3, 5, 4, 7, 3]
    loader = Loader(columns, Budget(12), pad_id=tokenizer.pad_token_id)
    assert loader.map(lambda batch: batch["attention_mask"].sum(dim=1)) == [3, 5, 4, 7, 3]
