"""sentence-transformers' trainer on omniloader's batches."""

import pytest
import torch
from datasets import Dataset, DatasetDict
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers

from omniloader import (
    Budget,
    LengthBucketBatchSampler,
    Loader,
    ShuffledSampler,
)
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.helpers import flat
from tests.integrations.common import from_all_ranks
from tests.integrations.trainers import (
    ONE_STEP,
    arguments,
    assert_same_gradient,
    gradient_from,
    gradient_of,
    on_processes,
)

pytestmark = pytest.mark.filterwarnings("ignore")

PAIRS = Dataset.from_list([{"anchor": f"w{i}", "positive": f"w{30 + i // 4}"} for i in range(24)])


class Embedding(BatchSamplerTrainer, SentenceTransformerTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        columns = (inputs[f"{name}_input_ids"].tolist() for name in ("anchor", "positive"))
        self.seen.append(list(zip(*columns, strict=True)))
        return super().compute_loss(model, inputs, *args, **kwargs)


def trainer_of(folder, batches, data=PAIRS, kind=None, gather=False, **options):
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(80)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = SentenceTransformer(modules=[modules.StaticEmbedding(words, embedding_dim=8)])
    model.model_card_data.generate_widget_examples = False
    loss = (kind or losses.MultipleNegativesRankingLoss)(model, gather_across_devices=gather)
    args = arguments(folder, Arguments, **{"num_train_epochs": 1} | options)
    trainer = Embedding(model, args, data, loss=loss, train_batch_sampler=batches)
    trainer.seen = []
    return trainer


def by_four(pairs, **options):
    return Loader(pairs, length=lambda pair: len(pair["anchor"]), batch_size=4, **options)


def trained(trainer):
    """Return the batches of all ranks, as pairs of token ids."""
    trainer.train()
    return flat(from_all_ranks(trainer.seen))


def has_duplicates(batch):
    return len({*flat(batch)}) < 2 * len(batch)


def test_no_duplicates_holds_across_the_columns(tmp_path):
    assert any(map(has_duplicates, trained(trainer_of(tmp_path, by_four))))
    reversed_pairs = [{"anchor": f"w{50 + i}", "positive": f"w{i}"} for i in range(0, 24, 2)]
    data = Dataset.from_list([*PAIRS, *reversed_pairs])
    batches = trained(trainer_of(tmp_path, by_four, data, batch_sampler="no_duplicates"))
    assert not any(map(has_duplicates, batches))
    assert len({*flat(batches)}) == 36
    assert len(batches) <= 10


def hook(dataset, batch_size, drop_last, seed, **others):
    order, lengths = ShuffledSampler(len(dataset), seed), [1] * len(dataset)
    return LengthBucketBatchSampler(order, lengths, batch_size, apart=dataset["positive"])


def our_samplers_go_in_its_hook(folder):
    options = {"batch_sampler": hook, "per_device_train_batch_size": 5}
    trainer = trainer_of(folder, None, **options)
    batches = trained(trainer)
    assert sorted(anchor for anchor, _ in flat(batches)) == list(range(24))
    assert not any(map(has_duplicates, batches))
    trainer.seen.clear()
    assert trainer.evaluate(PAIRS)["eval_loss"] > 0
    assert not any(map(has_duplicates, trainer.seen))

    parts = DatasetDict(a=PAIRS.select(range(12)), b=PAIRS.select(range(12, 24)))
    batches = trained(trainer_of(folder, None, parts, gather=True, **options))
    assert sorted(anchor for anchor, _ in flat(batches)) == list(range(24))
    assert all(len({anchor < 12 for anchor, _ in batch}) == 1 for batch in batches)


def test_its_own_trainer_takes_our_samplers_over_one_dataset(tmp_path):
    ours, seen = trainer_of(tmp_path, None, batch_sampler=hook), []
    ours.loss.register_forward_pre_hook(
        lambda _, args: seen.extend(args[0][0]["input_ids"].tolist())
    )
    SentenceTransformerTrainer(ours.model, ours.args, PAIRS, loss=ours.loss).train()
    assert sorted(seen) == list(range(24))


def unequal_batches_are_gathered(folder):
    data = PAIRS.select(range(0, 24, 4))
    batches = lambda pairs: by_four(pairs, group_by=[0, 0, 0, 0, 1, 1])  # noqa: E731
    trainer = trainer_of(folder, batches, data, gather=True, **ONE_STEP)
    model = trainer.model
    features, _ = trainer.collect_features(trainer.data_collator(list(data)))
    expected = gradient_of(losses.MultipleNegativesRankingLoss(model)(features, None), model)
    assert_same_gradient(gradient_from(trainer), expected)
    assert sorted(from_all_ranks(len(trainer.seen[0]))) == [2, 4]

    loss = trainer.loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    loss.mini_batch_size = 2  # as the cached losses have
    with pytest.raises(ValueError, match="needs batches of one size"):
        trainer.train()


def on_two(folder):
    our_samplers_go_in_its_hook(folder)
    unequal_batches_are_gathered(folder)


def test_one_process(tmp_path):
    our_samplers_go_in_its_hook(tmp_path)


def test_two_processes(tmp_path):
    on_processes(2, on_two, tmp_path)


def test_in_batch_negatives_are_not_cut(tmp_path):
    with pytest.raises(ValueError, match="unpad"):
        trainer_of(tmp_path, lambda pairs: by_four(pairs, step_size=8)).train()


def test_rules_that_would_be_ignored_are_refused(tmp_path):
    for batches, rule in (
        (lambda pairs: hook(pairs, 4, False, 0), "no_duplicates"),
        (lambda pairs: by_four(pairs, apart="anchor"), "no_duplicates"),
        (by_four, "group_by_label"),
        (by_four, hook),
    ):
        with pytest.raises(ValueError, match="would have no effect"):
            trainer_of(tmp_path, batches, batch_sampler=rule).train()
    with pytest.raises(TypeError, match="in-batch negatives"):
        trainer_of(tmp_path, Budget(30)).train()
