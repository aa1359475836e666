"""Unchanged trainers take the same steps with `unpad` as without it."""

import pytest
import sentence_transformers as st
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, models, pre_tokenizers

from omniloader.integrations.transformers import token_counts, unpad
from tests.integrations.tiny import tiny

pytestmark = pytest.mark.filterwarnings("ignore")


def words(length, seed):
    return "".join(f" w{(7 * seed + i * i) % 45 + 5}" for i in range(length))


def column(*lengths, seed=0):
    return [words(length, seed + i) for i, length in enumerate(lengths)]


PROMPTS, GOOD, BAD = column(12, 5, 20, 8), column(3, 9, 2, 6, seed=4), column(7, 1, 4, 4, seed=8)
PAIRS = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
RATED = {"prompt": PROMPTS * 2, "completion": GOOD + BAD, "label": [True] * 4 + [False] * 4}
ROLLOUTS = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
LORA = {"peft_config": LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.0)}


def tokenizer():
    names = ["<end>", "<pad>", "<mask>", *(f"w{i}" for i in range(3, 50))]
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "mask_token": "<mask>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


def saved(folder, name="llama", auto=None, **options):
    tiny(name, auto, **{"initializer_range": 0.1} | options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def settings(kind, folder, **options):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    steps = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "max_grad_norm": 0.0}
    return kind(str(folder), bf16=False, per_device_train_batch_size=4, **quiet | steps | options)


def assert_same_steps(make, shares=False):
    """Train plainly, with `unpad` before the trainer is made, and with `unpad(trainer)`."""
    changes = []
    for before, after in [(str, str), (unpad, str), (str, unpad)]:
        hf.set_seed(0)
        trainer = make(lambda model, before=before: unpad(model) if before is unpad else model)
        if after is unpad:
            assert unpad(trainer) is trainer
        start = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
        trainer.train()
        changes.append(torch.cat([each.flatten() for each in trainer.model.parameters()]) - start)
        if unpad in (before, after):
            counts = token_counts(trainer)
            assert counts["computed"] + shares <= counts["real"] < counts["padded"]
            assert (changes[-1] - changes[0]).norm() < 1e-4 * changes[0].norm()
    return trainer


def test_the_trainer(tmp_path):
    def make(change):
        data = Dataset.from_dict({"input_ids": tokenizer()(PROMPTS)["input_ids"], "note": GOOD})
        collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        args = settings(hf.TrainingArguments, tmp_path, gradient_accumulation_steps=2)
        return hf.Trainer(change(tiny("llama")), args, collator, data, data)

    trainer = assert_same_steps(make)
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (4, 20, 50)


def test_a_trainer_that_keeps_the_labels_from_the_model(tmp_path):
    weights, left = [], tokenizer()
    left.padding_side = "left"
    for is_unpadded in (False, True):
        data = Dataset.from_dict({"input_ids": left(PROMPTS)["input_ids"]})
        args = settings(hf.TrainingArguments, tmp_path, label_smoothing_factor=0.1)
        trainer = hf.Trainer(
            tiny("llama"), args, hf.DataCollatorForLanguageModeling(left, False), data
        )
        (unpad(trainer) if is_unpadded else trainer).train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("name", "data", "options", "extra"),
    [
        ("SFT", {"prompt": PROMPTS, "completion": GOOD}, {}, {}),
        ("SFT", {"text": PROMPTS}, {"neftune_noise_alpha": 5.0}, LORA),
        ("DPO", PAIRS, {}, {}),
        ("DPO", PAIRS, {"loss_type": ["aot_unpaired"]}, LORA),
        ("KTO", RATED, {}, {}),
        ("Reward", PAIRS, {}, {}),
        ("GRPO", {"prompt": PROMPTS}, ROLLOUTS | {"gradient_accumulation_steps": 2}, LORA),
        ("RLOO", {"prompt": PROMPTS}, ROLLOUTS, {}),
    ],
    ids=["SFT", "SFT NEFTune", "DPO", "DPO unpaired", "KTO", "Reward", "GRPO", "RLOO"],
)
def test_trl(name, data, options, extra, tmp_path):
    classifier = hf.AutoModelForSequenceClassification
    rewarding = saved(tmp_path / "reward", auto=classifier, num_labels=1, pad_token_id=None)
    auto, path = (classifier, rewarding) if name == "Reward" else (hf.AutoModelForCausalLM, None)
    path = path or saved(tmp_path / "policy")

    def make(change):
        rewards = {"reward_funcs": rewarding} if "num_generations" in options else {}
        return getattr(trl, f"{name}Trainer")(
            change(auto.from_pretrained(path)),
            args=settings(getattr(trl, f"{name}Config"), tmp_path, **options),
            train_dataset=Dataset.from_dict(data),
            **rewards | extra,
        )

    trainer = assert_same_steps(make, shares=name != "SFT")
    for helper in filter(None, [getattr(trainer, "ref_model", None)]):
        assert token_counts(helper)["computed"] < token_counts(helper)["real"]
    for helper in getattr(trainer, "reward_funcs", ()):
        assert token_counts(helper)["computed"] < token_counts(helper)["real"]


def test_the_sentence_transformer_trainer(tmp_path):
    path = saved(tmp_path, "bert", hf.AutoModel)

    def make(change):
        model = change(st.SentenceTransformer(modules=[Transformer(path), Pooling(16)]))
        args = settings(st.SentenceTransformerTrainingArguments, tmp_path)
        data = Dataset.from_dict({"query": PROMPTS, "answer": GOOD})
        loss = MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, args, data, loss=loss)

    assert_same_steps(make)


def test_the_cross_encoder_trainer(tmp_path):
    path = saved(tmp_path, "bert", hf.AutoModelForSequenceClassification, num_labels=1)

    def make(change):
        model = change(st.CrossEncoder(path))
        args = settings(st.CrossEncoderTrainingArguments, tmp_path)
        data = Dataset.from_dict({"query": PROMPTS, "answer": GOOD, "label": [1.0, 0.0, 0.0, 1.0]})
        return st.CrossEncoderTrainer(model, args, data, loss=BinaryCrossEntropyLoss(model))

    assert_same_steps(make)


def test_query_expansion_is_refused(tmp_path):
    model = st.MultiVectorEncoder(saved(tmp_path, "bert", hf.AutoModel))
    model[0].query_expansion = {"strategy": "fixed", "length": 32}
    with pytest.raises(ValueError, match="read the padded places"):
        unpad(model)
    assert not any("_unpad" in vars(each) for each in model.modules())
    model[0].query_expansion = None
    assert unpad(model) is model
