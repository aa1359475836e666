"""TRL's trainers on omniloader's batches."""

from functools import partial

import pytest
import transformers as hf
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy

from omniloader import (
    Budget,
    Loader,
    NativeLength,
    PackedCollator,
    PackingBatchSampler,
    Packs,
    ShuffledSampler,
    StreamLoader,
    TokenBudgetBatchSampler,
    sequence_lengths,
)
from omniloader.integrations._trainer.trl import PAIRWISE_LOSSES
from omniloader.integrations.transformers import BatchSamplerTrainer
from tests.integrations.common import from_all_ranks
from tests.integrations.trainers import (
    ONE_STEP,
    ROWS,
    SEVERAL_STEPS,
    WHOLE_EPOCH,
    arguments,
    assert_same_gradient,
    barrier,
    buckets,
    budget,
    cases,
    gradient_from,
    inputs_of,
    on_processes,
    over_tokens,
    packs,
    processes,
    tiny_model,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore")


IN_ORDER = SEVERAL_STEPS | {"train_sampling_strategy": "sequential"}


def one_batch():
    share = len(ROWS) // processes()
    return ONE_STEP | {"per_device_train_batch_size": share, "per_device_eval_batch_size": share}


def text(tokens):
    return "".join(f" w{token}" for token in tokens)


CHATS = Dataset.from_list([{"prompt": text(row[:1]), "completion": text(row[1:])} for row in ROWS])
PAIRS = Dataset.from_list(
    [
        {"prompt": text(row[:1]), "chosen": text(row[1:]), "rejected": text([*row[:0:-2], 3])}
        for row in ROWS
    ]
)


class SFT(BatchSamplerTrainer, trl.SFTTrainer):
    pass


class DPO(BatchSamplerTrainer, trl.DPOTrainer):
    pass


def tokenizer():
    vocabulary = {"<pad>": 0, "<end>": 1} | {f"w{i}": i for i in range(2, 50)}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def sft(folder, batches=None, kind=SFT, dataset=CHATS, model="llama", collator=None, **options):
    return kind(
        tiny_model(model),
        arguments(folder, trl.SFTConfig, bf16=False, **options),
        data_collator=collator,
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tokenizer(),
        **{"train_batch_sampler": batches, "eval_batch_sampler": batches} if batches else {},
    )


def dpo(folder, batches=None, kind=DPO, **options):
    return kind(
        tiny_model(),
        ref_model=tiny_model(initializer_range=0.4),
        args=arguments(folder, trl.DPOConfig, bf16=False, **options),
        train_dataset=PAIRS,
        eval_dataset=PAIRS,
        processing_class=tokenizer(),
        **{"train_batch_sampler": batches, "eval_batch_sampler": batches} if batches else {},
    )


def pair_budget(dataset):
    keys = ("prompt_ids", "chosen_ids", "rejected_ids")
    lengths = [
        2 * (len(p) + max(len(c), len(r)))
        for p, c, r in zip(*map(dataset.__getitem__, keys), strict=True)
    ]
    return TokenBudgetBatchSampler(ShuffledSampler(len(dataset)), lengths, 64)


def assert_same_metrics(trainer, plain):
    metrics = trainer.evaluate()
    for name, value in plain.evaluate().items():
        assert name.endswith(("time", "second")) or metrics[name] == pytest.approx(value), name


def pair_steps(dataset):
    return Loader(dataset, Budget(64), pair_budget(dataset).lengths, step_size=len(dataset))


def sft_matches_the_plain_trainer(folder):
    gradient = gradient_from(sft(folder, kind=trl.SFTTrainer, **one_batch()))
    setups = [
        {"batches": budget},
        {"batches": packs},
        {"batches": lambda dataset: Loader(dataset, Budget(30))},
        {"batches": lambda dataset: Loader(dataset, Packs(32), causal=True)},
        {"batches": packs, "collator": PackedCollator()},
        {"batches": lambda dataset: StreamLoader(dataset, Packs(32), "input_ids", window=10)},
    ]
    for case in setups:
        trainer = sft(folder, **case, shuffle_dataset=True, **WHOLE_EPOCH)
        with inputs_of(trainer.model) as seen:
            assert_same_gradient(gradient_from(trainer), gradient)
        assert max(batch["input_ids"].numel() for batch in seen) <= 32


def dpo_matches_the_plain_trainer(folder):
    plain = partial(dpo, folder, kind=trl.DPOTrainer, **one_batch())
    trainer = dpo(folder, pair_budget, **one_batch() | WHOLE_EPOCH)
    assert_same_metrics(trainer, plain())
    with inputs_of(trainer.model) as seen:
        assert_same_gradient(gradient_from(trainer), gradient_from(plain()))
    assert max(batch["input_ids"].numel() for batch in seen) <= 64
    sizes = from_all_ranks(tuple(len(batch["input_ids"]) for batch in seen))
    assert len(set(sizes)) == processes()  # the ranks' batches differ in size


def sft_resumes(folder):
    options = {"num_train_epochs": 2, "learning_rate": 0.01, "gradient_accumulation_steps": 2}
    whole = sft(folder, packs, save_strategy="steps", save_steps=1, **options)
    whole.train()
    barrier()
    resumed = sft(folder, packs, **options)
    resumed.train(str(folder / "checkpoint-1"))
    assert weights(resumed.model).equal(weights(whole.model))


def sft_takes_the_plain_trainers_steps(folder):
    plain = sft(folder, kind=trl.SFTTrainer, **IN_ORDER)
    assert_same_metrics(sft(folder, Packs(16), **IN_ORDER), plain)
    expected = gradient_from(sft(folder, kind=trl.SFTTrainer, **IN_ORDER))
    for policy in (Budget(16), Packs(16)):
        trainer = sft(folder, policy, **IN_ORDER)
        with inputs_of(trainer.model) as seen:
            assert_same_gradient(gradient_from(trainer), expected)
        assert max(batch["input_ids"].numel() for batch in seen) <= 16


CHECKS = [sft_matches_the_plain_trainer, dpo_matches_the_plain_trainer, sft_resumes]


@pytest.mark.parametrize(
    ("check", "size"), cases(CHECKS, 1, 2) + cases([sft_takes_the_plain_trainers_steps], 1, 3)
)
def test_on_processes(check, size, tmp_path):
    on_processes(size, check, tmp_path)


def shapes(trainer):
    with inputs_of(trainer.model) as seen:
        trainer.train()
    return [tuple(batch["input_ids"].shape) for batch in seen]


def test_a_sampler_can_be_set_after_construction(tmp_path):
    trainer = sft(tmp_path, num_train_epochs=1)
    trainer.train_batch_sampler = sampler = packs(trainer.train_dataset)
    assert shapes(trainer) == [(1, sampler.lengths[batch].sum()) for batch in sampler]


def test_stale_lengths_are_noticed(tmp_path):
    tokenized = Dataset.from_dict({"input_ids": ROWS})
    trainer = sft(tmp_path, dataset=tokenized, shuffle_dataset=True, max_steps=1)
    trainer.train_batch_sampler = budget(tokenized)
    with pytest.raises(ValueError, match="make train_batch_sampler a function"):
        trainer.train()
    trainer.train_batch_sampler = buckets(tokenized)
    with pytest.warns(UserWarning, match="make train_batch_sampler a function"):
        trainer.train()


def test_trls_rounding_stays_within_the_limit(tmp_path):
    options = {"pad_to_multiple_of": 8, "num_train_epochs": 1}
    with pytest.warns(UserWarning, match="pad_to_multiple_of=8 is not applied"):
        assert max(rows * width for rows, width in shapes(sft(tmp_path, budget, **options))) <= 30
    for batches in (packs, over_tokens(TokenBudgetBatchSampler, 32, regime=NativeLength(8))):
        for rows, width in shapes(sft(tmp_path, batches, **options)):
            assert (width % 8, rows * width <= 32) == (0, True)


def test_a_streaming_dataset_is_prepared_by_trl_and_batched_by_us(tmp_path):
    def stream(dataset):
        return StreamLoader(dataset, Packs(32), "input_ids", window=10)

    trainer = sft(tmp_path, stream, dataset=CHATS.to_iterable_dataset(3), **WHOLE_EPOCH)
    assert_same_gradient(gradient_from(trainer), gradient_from(sft(tmp_path, packs, **WHOLE_EPOCH)))


def test_trls_packs_are_checked_too(tmp_path):
    with pytest.raises(ValueError, match="see each other"):
        sft(tmp_path, packs, model="bloom").train()


def test_dpo_cannot_pack(tmp_path):
    def pair_packs(dataset):
        lengths = sequence_lengths(dataset, "chosen_ids")
        return PackingBatchSampler(range(len(dataset)), lengths, 64)

    with pytest.raises(ValueError, match="cannot pack"):
        dpo(tmp_path, pair_packs).train()


@pytest.mark.parametrize("loss", [["aot_unpaired"], ["aot"], ["sigmoid", "sft"]], ids=str)
def test_dpo_losses_that_read_the_whole_batch_are_refused(tmp_path, loss):
    with pytest.raises(ValueError, match=f"{loss[-1]}.*unpad"):
        dpo(tmp_path, pair_steps, loss_type=loss).train()


def test_the_listed_dpo_losses_match_the_plain_trainer(tmp_path):
    options = one_batch() | {"loss_type": sorted(PAIRWISE_LOSSES), "label_smoothing": 0.1}
    expected = gradient_from(dpo(tmp_path, kind=trl.DPOTrainer, **options))
    assert_same_gradient(gradient_from(dpo(tmp_path, pair_steps, **options)), expected)


def test_a_loss_function_under_trl_is_checked_too(tmp_path):
    def over_rows(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return cross_entropy(logits, labels[:, 1:], reduction="sum") / len(labels)

    trainer = sft(tmp_path, Budget(30), **ONE_STEP)
    trainer.compute_loss_func = over_rows
    with pytest.raises(ValueError, match="count_targets"):
        trainer.train()


class Reward(BatchSamplerTrainer, trl.RewardTrainer):
    pass


def test_a_reward_model_has_the_plain_trainers_metrics_and_gradient(tmp_path):
    def start(kind, **options):
        model = tiny_model(auto=hf.AutoModelForSequenceClassification, num_labels=1)
        args = arguments(tmp_path, trl.RewardConfig, bf16=False, **one_batch())
        args.per_device_eval_batch_size = 5
        return kind(model, args, None, PAIRS, PAIRS, tokenizer(), **options)

    def batches(pairs):
        longer = lambda pair: 2 * max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))  # noqa: E731
        return Loader(pairs, Budget(64), longer, step_size=len(pairs))

    plain = start(trl.RewardTrainer)
    ours = start(Reward, train_batch_sampler=batches, eval_batch_sampler=batches)
    with pytest.warns(UserWarning, match="eval_batch_sampler has no effect"):
        assert_same_metrics(ours, plain)
    assert_same_gradient(gradient_from(ours), gradient_from(plain))


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer", "KTOTrainer"])
def test_other_trainers_are_refused(name):
    class Grouping(BatchSamplerTrainer, getattr(trl, name)):
        pass

    with pytest.raises(TypeError, match=f"{name}.*unpad"):
        Grouping(tiny_model(), train_dataset=CHATS, train_batch_sampler=budget)
