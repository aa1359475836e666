"""Real models give each sample the same result in a collated batch as they do alone."""

import pytest
import torch
import transformers as hf
from datasets import Dataset
from tokenizers import Tokenizer, models
from torch.nn.functional import conv1d, cross_entropy, pad
from trl import SFTConfig, SFTTrainer

from omniloader import (
    Buckets,
    Budget,
    Concat,
    DynamicCollator,
    Loader,
    NativeLength,
    PackedCollator,
    Packs,
    Pad,
)
from tests.integrations.trainers import SMALL

pytestmark = pytest.mark.filterwarnings("ignore")

CAUSAL = {
    "llama": lambda: hf.LlamaConfig(**SMALL),
    "gpt2": lambda: hf.GPT2Config(**SMALL),
    "lfm2": lambda: hf.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]),
    "mpt": lambda: hf.MptConfig(**SMALL),
    "bloom": lambda: hf.BloomConfig(**SMALL),
}
TEXTS = [{"input_ids": [(7 * n + i) % 40 + 3 for i in range(n)]} for n in (3, 9, 1, 6)]
MASKS = {"input_ids": "attention_mask"}


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def causal(name, **options):
    return hf.AutoModelForCausalLM.from_config(CAUSAL[name](), **options).eval()


def alone(sample):
    return {key: torch.as_tensor(value)[None] for key, value in sample.items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("policy", [Buckets(3), Budget(32, regime=NativeLength(8))], ids=str)
@pytest.mark.parametrize(
    ("name", "auto", "target"),
    [
        ("bert", hf.AutoModelForSequenceClassification, lambda ids: {"label": len(ids) % 2}),
        ("bert", hf.AutoModelForSequenceClassification, lambda ids: {"labels": [1.0, 1.0]}),
        ("bert", hf.AutoModelForTokenClassification, lambda ids: {"labels": [n % 2 for n in ids]}),
        ("gpt2", hf.AutoModelForSequenceClassification, lambda ids: {"label": len(ids) % 2}),
        ("t5", hf.AutoModelForSeq2SeqLM, lambda ids: {"labels": [*ids[:4], 9]}),
    ],
    ids=["classifier", "multi-label", "tagger", "decoder classifier", "encoder-decoder"],
)
def test_a_loaders_batches_give_each_sample_its_own_result(name, auto, target, policy):
    options = SMALL | {"pad_token_id": 49, "decoder_start_token_id": 0, "d_ff": 8}
    model = auto.from_config(hf.AutoConfig.for_model(name, **options)).eval()
    rows = [
        text | target(ids := text["input_ids"]) | {"attention_mask": [1] * len(ids), "text": "a"}
        for text in TEXTS
    ]
    for indices, batch in Loader(Dataset.from_list(rows), policy, pad_id=49).with_indices():
        output, losses, counts = model(**batch), [], []
        for i, logits in zip(indices, output.logits, strict=True):
            (labels,) = alone(target(TEXTS[i]["input_ids"])).values()
            own = model(**alone(TEXTS[i]), labels=labels)
            assert_close(logits[: own.logits.shape[1]], own.logits[0])
            losses.append(own.loss * labels.numel())
            counts.append(labels.numel())
        assert_close(output.loss, sum(losses) / sum(counts))


@pytest.mark.parametrize("policy", [Buckets(3), Budget(12), Packs(12)], ids=str)
def test_the_policy_does_not_change_a_causal_models_loss(policy):
    model, losses = causal("llama"), []
    chats = [text | {"completion_mask": [t % 3 for t in text["input_ids"]]} for text in TEXTS]
    for text, chat in zip(TEXTS, chats, strict=True):
        each = cross_entropy(
            model(**alone(text)).logits[0, :-1], alone(text)["input_ids"][0, 1:], reduction="none"
        )
        losses += each[torch.tensor(chat["completion_mask"][1:]) != 0]
    loader = Loader(chats, policy, step_size=4, pad_id=0, causal=True)
    (step,) = loader.steps(mean_over="next_tokens", model=model)
    assert_close(
        sum(model(**batch).loss * weight for batch, weight in step), torch.stack(losses).mean()
    )


def test_wav2vec2_ctc_loss():
    config = hf.Wav2Vec2Config(
        **SMALL,
        conv_dim=(8, 8),
        conv_kernel=(10, 4),
        conv_stride=(5, 4),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",  # the "group" norm would average over the padding
        ctc_loss_reduction="none",
    )
    model = hf.Wav2Vec2ForCTC(config).eval()
    clips = [(torch.randn(1, n), torch.randint(1, 50, (n // 100,)).int()) for n in (900, 410, 655)]
    expected = [model(wave, labels=labels[None].long()) for wave, labels in clips]

    audio, text = DynamicCollator(rules={0: Pad(-1), 1: Pad(value=-100)})(clips)
    output = model(audio.values[:, 0], attention_mask=audio.mask, labels=text.values)
    assert_close(output.loss, torch.cat([each.loss for each in expected]))
    for logits, each in zip(output.logits, expected, strict=True):
        assert_close(logits[: each.logits.shape[1]], each.logits[0])


def test_t5_loss_with_label_smoothing(tmp_path):
    config = hf.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, decoder_start_token_id=0
    )
    model = hf.T5ForConditionalGeneration(config).eval()
    targets = [text["input_ids"] for text in reversed(TEXTS)]
    pairs = [
        text | {"labels": target, "decoder_input_ids": [0, *target[:-1]]}
        for text, target in zip(TEXTS, targets, strict=True)
    ]
    logits = [
        model(**alone(text | {"labels": target})).logits[0]
        for text, target in zip(TEXTS, targets, strict=True)
    ]
    labels = torch.tensor([token for target in targets for token in target])

    batch = DynamicCollator(regime=NativeLength(8), masks=MASKS)(pairs)
    assert_close(model(**batch).logits[batch["labels"] != -100], torch.cat(logits))
    # With label smoothing, the Trainer takes the labels out before it calls the model.
    arguments = hf.TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True)
    loss = hf.Trainer(model, arguments).compute_loss(model, batch)
    assert_close(loss, cross_entropy(torch.cat(logits), labels, label_smoothing=0.1))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("chosen", [(0, 1, 2, 3), (1, 2), (1, 3)], ids=str)
def test_qwen2_vl_on_samples_with_and_without_images(side, chosen):
    start, image = 48, 49
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    config = hf.Qwen2VLConfig(
        text_config=SMALL | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        vision_start_token_id=start,
        image_token_id=image,
    )
    model = hf.Qwen2VLForConditionalGeneration(config).eval()

    def sample(text, grids):
        ids = [token for _, h, w in grids for token in (start, *[image] * (h * w // 4), 2)] + text
        tokens = {"input_ids": ids, "mm_token_type_ids": [int(token == image) for token in ids]}
        pixels = torch.randn(sum(h * w for _, h, w in grids), 3 * 2 * 14 * 14)
        images = {"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)} if grids else {}
        return tokens, images

    grids = [[(1, 4, 4)], [], [(1, 2, 6), (1, 4, 2)], []]
    parts = [sample(TEXTS[i]["input_ids"], grids[i]) for i in chosen]
    expected = [model(**alone(tokens), **images).logits[0] for tokens, images in parts]

    rules = {"input_ids": Pad(side=side), "pixel_values": Concat(), "image_grid_thw": Concat()}
    batch = DynamicCollator(masks=MASKS, rules=rules)([tokens | images for tokens, images in parts])
    assert_close(model(**batch).logits[batch["attention_mask"]], torch.cat(expected))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("position_ids", [False, True])
def test_left_padded_generation(name, position_ids):
    model = causal(name)
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    batch = DynamicCollator(side="left", masks=MASKS, position_ids=position_ids)(TEXTS)
    assert model.generate(**batch, **options)[:, -5:].tolist() == [
        model.generate(**alone(text), **options)[0, -5:].tolist() for text in TEXTS
    ]


def test_left_padded_scoring_needs_the_positions():
    model = causal("gpt2")
    expected = torch.cat([model(**alone(text)).logits[0] for text in TEXTS])
    batch = DynamicCollator(side="left", masks=MASKS, position_ids=True)(TEXTS)
    assert_close(model(**batch).logits[batch["attention_mask"]], expected)
    del batch["position_ids"]
    assert (model(**batch).logits[batch["attention_mask"]] - expected).abs().max() > 0.1


def packing_error(model, **options):
    """Return how far the pack's logits and loss are from those of the samples run alone."""
    chats = [text | {"completion_mask": [t % 3 for t in text["input_ids"]]} for text in TEXTS]
    logits = [model(**alone(text), use_cache=False).logits[0] for text in TEXTS]
    losses = [
        cross_entropy(own[t - 1], torch.tensor(token))
        for own, chat in zip(logits, chats, strict=True)
        for t, token in enumerate(chat["input_ids"])
        if t and chat["completion_mask"][t]
    ]
    batch = PackedCollator(**options)(chats)
    output = model(**batch)
    real = output.logits[batch["input_ids"] != 0]
    return max(
        (real - torch.cat(logits)).abs().max(), (output.loss - torch.stack(losses).mean()).abs()
    )


layouts = pytest.mark.parametrize("layout", [{}, {"multiple_of": 4, "pad_to": 32}], ids=str)


@layouts
@pytest.mark.parametrize(
    ("name", "attention", "options"),
    [
        ("llama", "sdpa", {}),
        ("llama", "sdpa", {"block_mask": True}),
        ("llama", "eager", {"block_mask": True}),
        ("mpt", "eager", {"block_mask": True}),
    ],
    ids=str,
)
def test_packed_samples_stay_apart(name, attention, options, layout):
    assert packing_error(causal(name, attn_implementation=attention), **options, **layout) < 1e-3


def convolve_each_segment(states, weight, bias, seq_idx=None, **_):
    """Do on a CPU what the `causal_conv1d` CUDA kernel does with `seq_idx`."""
    sizes = [states.shape[-1]]
    if seq_idx is not None:
        assert (seq_idx.dtype, seq_idx.shape) == (torch.int32, (1, *sizes))
        sizes = seq_idx.unique_consecutive(return_counts=True)[1].tolist()
    segments = (pad(each, (weight.shape[1] - 1, 0)) for each in states.split(sizes, -1))
    return torch.cat([conv1d(s, weight[:, None], bias, groups=len(weight)) for s in segments], -1)


@layouts
def test_seq_idx_separates_samples_in_lfm2(layout, monkeypatch):
    model = causal("lfm2")
    with pytest.raises(ValueError, match="without `causal_conv1d`"):
        packing_error(model, seq_idx=True, **layout)
    kernel = "transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn"
    monkeypatch.setattr(kernel, convolve_each_segment)
    assert packing_error(model, seq_idx=True, **layout) < 1e-3
    assert packing_error(model, **layout) > 0.1


@pytest.mark.parametrize("name", ["lfm2", "mpt", "bloom"])
def test_positions_alone_do_not_separate_samples_in_these_models(name):
    assert packing_error(causal(name)) > 0.1


def test_bloom_refuses_a_block_mask():
    with pytest.raises(ValueError, match="too many values to unpack"):
        packing_error(causal("bloom"), block_mask=True)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_block_mask_works_in_bfloat16(attention):
    model = causal("llama", attn_implementation=attention, dtype=torch.bfloat16)
    packs = [PackedCollator(block_mask=mask)(TEXTS) for mask in (model.dtype, True, False)]
    assert packs[0]["attention_mask"].dtype == torch.bfloat16
    *masked, plain = (model(**pack).logits for pack in packs)
    torch.testing.assert_close(masked, [plain, plain])


@pytest.mark.parametrize(
    "names", [["completion_mask"], ["assistant_masks"], ["completion_mask", "assistant_masks"]]
)
def test_labels_equal_those_of_trl(names, tmp_path):
    chats = [
        text | {name: torch.randint(2, (len(text["input_ids"]),)).tolist() for name in names}
        for text in TEXTS * 4
    ]
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    arguments = SFTConfig(
        tmp_path,
        padding_free=True,
        max_length=None,
        completion_only_loss=True,
        use_cpu=True,
        bf16=False,
    )
    trainer = SFTTrainer(
        causal("llama"),
        arguments,
        train_dataset=Dataset.from_list(chats),
        processing_class=hf.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
        ),
    )
    theirs = trainer.data_collator(list(trainer.train_dataset))
    ours = PackedCollator(seq_idx=True)(chats)
    for key in ("input_ids", "labels", "position_ids", "seq_idx"):
        torch.testing.assert_close(ours[key], theirs[key])
