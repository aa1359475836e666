"""Each sample's outputs and gradients in a pack equal its own run's, or the model is refused."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from omniloader import (
    Budget,
    Concat,
    DynamicCollator,
    FixedLength,
    Loader,
    NativeLength,
    PackedCollator,
    Packs,
)
from omniloader.attention import check_model, check_packing, padding_fault
from omniloader.attention._kernels import branches_of
from omniloader.collate.default import default_collator
from omniloader.integrations.transformers import BatchSamplerTrainer, unpad, use_packed_attention
from tests.integrations.tiny import (
    DECODERS,
    ENCODERS,
    GROUPED,
    MIXED,
    SMALL,
    Largest,
    assert_close,
    tiny,
    tiny_gemma_3,
    tiny_qwen2_vl,
)
from tests.integrations.trainers import IS_RECENT, arguments
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not IS_RECENT, reason="use_packed_attention needs transformers 5"),
]

ROTARY = {"position_embedding_type": "rotary"}
TEXTS = [[(7 * n + i * i) % 46 + 4 for i in range(n)] for n in (60, 1, 40, 5, 5)]
TAGGED = [{"input_ids": text, "labels": [token % 2 for token in text]} for text in TEXTS]
TAGS = [tag for row in TAGGED for tag in row["labels"]]


def rows(texts=TEXTS):
    return [{"input_ids": text} for text in texts]


def apart(model, texts=TEXTS):
    return torch.cat([model(torch.tensor([text]), use_cache=False)[0][0] for text in texts])


def in_a_pack(model, texts=TEXTS, **options):
    pack = PackedCollator(causal=False, pad_value=1, **options)(rows(texts))
    return model(**pack)[0][pack["input_ids"] != 1]


def with_gradients(model, outputs):
    model.zero_grad()
    (outputs * torch.linspace(-1, 1, outputs.numel()).view(outputs.shape)).mean().backward()
    return outputs, [weight.grad for weight in model.parameters() if weight.grad is not None]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in DECODERS | ENCODERS), ("esm", ROTARY)], ids=str
)
def test_outputs_and_gradients_equal_those_of_the_samples_alone(name, options, checkpointing):
    model = tiny(name, **options).train()
    expected = with_gradients(model, apart(model))
    use_packed_attention(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    layout = {"multiple_of": 4, "pad_to": 700} if checkpointing else {}
    assert_close(with_gradients(model, in_a_pack(model, **layout)), expected)


@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_no_tensor_has_a_cell_for_each_pair_of_tokens(name):
    model = tiny(name)
    use_packed_attention(model)
    with Largest() as largest:
        tokens = len(in_a_pack(model, TEXTS * 4))
    assert tokens < largest.size < tokens**2


@pytest.mark.parametrize("name", ["mistral", "gpt2", "roberta", "modernbert"])
def test_padded_batches_single_rows_and_generation_are_unchanged(name):
    before, model = tiny(name), tiny(name)
    use_packed_attention(model)
    use_packed_attention(model)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    batch = DynamicCollator(side="left", masks={"input_ids": "attention_mask"})(rows())
    assert_close(model(**batch).logits, before(**batch).logits)
    assert_close((apart(model), in_a_pack(model)), (apart(before),) * 2)
    single = {"input_ids": torch.tensor(TEXTS[:1])}
    for inputs in (batch, single) if name in DECODERS else ():
        for cache in ("dynamic", "static"):
            options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
            assert model.generate(**inputs, **options).equal(before.generate(**inputs, **options))


@pytest.mark.parametrize(
    ("name", "auto", "options"),
    [
        ("gemma2", None, GROUPED),
        ("bloom", None, {}),
        ("lfm2", None, GROUPED | {"layer_types": ["conv", "full_attention"]}),
        ("deberta-v2", hf.AutoModelForTokenClassification, {}),
        ("bert", hf.AutoModelForSequenceClassification, {}),
        ("bert", hf.AutoModelForQuestionAnswering, {}),
        ("llama", hf.AutoModelForSequenceClassification, {}),
        ("t5", hf.AutoModelForSeq2SeqLM, {"d_ff": 8, "decoder_start_token_id": 0}),
    ],
    ids=str,
)
def test_other_models_are_refused_and_left_as_they_were(name, auto, options):
    model = tiny(name, auto, **options)
    before = model.config._attn_implementation
    with pytest.raises(ValueError, match="cannot use packed attention, so pad its batches"):
        use_packed_attention(model)
    assert model.config._attn_implementation == before
    assert not model.base_model._forward_pre_hooks


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("roberta", {"causal": False}, "numbers its positions differently"),
        ("modernbert", {"causal": False}, "see each other"),
        ("esm", {"causal": False, "position_start": 2}, "see each other"),
        ("bert", {}, "need causal=False"),
        ("llama", {"causal": False}, "set causal=True"),
        ("mistral", {"block_mask": True}, "replaces the sliding window"),
    ],
    ids=str,
)
def test_the_check_names_the_fault(name, options, message):
    with pytest.raises(ValueError, match=message):
        check_model(torch.compile(tiny(name)), PackedCollator(**options))


def test_gemma_2_takes_packs_with_its_own_attention():
    model = tiny("gemma2", **GROUPED, **MIXED)
    check_packing(model, PackedCollator())
    assert_close(with_gradients(model, in_a_pack(model)), with_gradients(model, apart(model)))


def test_a_cache_or_a_mask_cannot_join_the_samples():
    model, pack = tiny("llama"), PackedCollator()(rows())
    use_packed_attention(model)
    assert_close(model(**pack | {"use_cache": True}).logits[0], apart(model))
    with pytest.raises(ValueError, match="see each other; leave it out"):
        model(**pack, attention_mask=torch.ones_like(pack["input_ids"]))


def test_the_check_outgrows_the_window():
    with pytest.raises(ValueError, match="other outputs in a pack"):
        check_packing(tiny("mistral"), lambda samples: PackedCollator(block_mask=True)(samples))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_padding_has_no_positions_beyond_the_samples(name, packed):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    long = {"rope_parameters": rope, "original_max_position_embeddings": 64}
    model = tiny(name, max_position_embeddings=128, **long if name == "phi3" else {})
    tokens = torch.tensor(TEXTS[:1])
    expected = model(tokens, labels=tokens).loss
    if packed:
        use_packed_attention(model)
    assert_close(model(**PackedCollator(pad_to=256)(rows(TEXTS[:1]))).loss, expected)


@pytest.mark.parametrize("name", ["mistral", "roberta"])
def test_twenty_packs_compile_once(name):
    model, counter = tiny(name), CompileCounterWithBackend("aot_eager")
    use_packed_attention(model)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    for i in range(20):
        texts = [TEXTS[0][j : j + 1 + (i * 7 + j) % 20] for j in range(2 + i % 5)]
        actual = with_gradients(model, in_a_pack(compiled, texts, pad_to=128))
        assert_close(actual, with_gradients(model, apart(model, texts)))
    assert counter.frame_count == 1


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0
    names = "item tolist numpy cpu nonzero unique equal __bool__ __int__ __index__ __float__"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.names.split() or args[1:2] == ("cpu",)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["mistral", "bert"])
@pytest.mark.parametrize("packed", [True, False])
def test_no_layer_waits_for_the_host(name, packed):
    texts, counts = [*TEXTS, TEXTS[0][:30]], []
    collator = PackedCollator(causal=False) if packed else default_collator(Budget(999), 1, None)
    for layers in (1, 5):
        model = unpad(tiny(name, num_hidden_layers=layers))
        branches_of.cache_clear()
        with HostReads() as reads:
            model(**collator(rows(texts)))
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["lfm2", "lfm2_moe"])
def test_a_leak_cannot_hide_in_rounding(name, dtype):
    options = GROUPED | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.02}
    if name == "lfm2_moe":
        options |= {"num_dense_layers": 1, "moe_intermediate_size": 8, "num_experts": 4}
    with pytest.raises(ValueError, match="see each other"):
        check_packing(tiny(name, **options).to(dtype), PackedCollator())


@pytest.mark.parametrize("name", ["llama", "bert", "qwen3_moe"])
def test_rounding_is_no_reason_to_refuse(name):
    use_packed_attention(model := tiny(name, initializer_range=0.02).bfloat16())
    assert model.config._attn_implementation == "packed_sdpa"


def test_llama_4_takes_only_packs_in_which_the_place_does_not_matter():
    options = {"floor_scale": 32, "no_rope_layers": [1, 0], "intermediate_size_mlp": 8}
    model, texts = tiny("llama4_text", **GROUPED, **options), [TEXTS[0][:12], TEXTS[2][:19]]
    for collator in (PackedCollator(), PackedCollator(pad_to=32)):
        with pytest.raises(ValueError, match="by a token's place in the row"):
            check_packing(model, collator)
    check_packing(model, PackedCollator(pad_to=31))
    assert_close(in_a_pack(model, texts, pad_to=31), apart(model, texts))


def test_a_model_inside_a_module_is_checked_unless_it_is_only_a_frozen_helper():
    loader = Loader(rows(), Packs(64), step_size=5, causal=True)
    module = torch.nn.ModuleDict({"lm": tiny("bloom")})
    with pytest.raises(ValueError, match="in BloomForCausalLM, the samples of a pack see each"):
        next(loader.steps(mean_over="next_tokens", model=module))
    module.requires_grad_(False)["policy"] = tiny("llama")
    assert next(loader.steps(mean_over="next_tokens", model=module)).targets == 106
    with pytest.raises(TypeError, match="no transformers model in Linear"):
        check_packing(torch.nn.Linear(1, 1), PackedCollator())


@pytest.mark.parametrize(
    ("name", "is_ours", "advice"),
    [("llama", True, None), ("llama", False, "Call use_packed"), ("stablelm", True, "Keep its")],
)
def test_a_model_that_stays_at_t_times_t_is_told(name, is_ours, advice):
    model = tiny(name, num_key_value_heads=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use_packed_attention(model) if is_ours else check_packing(model, PackedCollator())
    said = [str(each.message) for each in caught if "T * T" in str(each.message)]
    assert [advice in each for each in said] == [True] * bool(advice)
    assert_close(in_a_pack(model), apart(model))


@pytest.mark.parametrize("name", ["gpt2", "lfm2"])
def test_a_model_without_weights_is_checked_in_its_first_forward_pass(name):
    options = GROUPED | {"layer_types": ["conv", "full_attention"]} if name == "lfm2" else {}
    with torch.device("meta"):
        use_packed_attention(model := tiny(name, **options))
    model.to_empty(device="cpu").load_state_dict((loaded := tiny(name, **options)).state_dict())
    for mine, theirs in zip(model.buffers(), loaded.buffers(), strict=True):
        mine.copy_(theirs)
    if name == "lfm2":
        with pytest.raises(ValueError, match="see each other"):
            in_a_pack(model)
    else:
        assert_close(in_a_pack(model), apart(loaded))


def trained_after_a_check():
    """Return whether each weight moved, for a sharded model and for one in a sharded module."""
    moved = []
    for root in (tiny("llama"), Holder(tiny("llama"))):
        for layer in getattr(root, "lm", root).model.layers:
            fully_shard(layer)
        check_packing(fully_shard(root), PackedCollator())
        optimizer = torch.optim.SGD(root.parameters(), lr=1.0)
        before = [weight.full_tensor().clone() for weight in root.parameters()]
        root(**PackedCollator()(rows())).loss.backward()
        optimizer.step()
        after = [weight.full_tensor() for weight in root.parameters()]
        moved += [not a.equal(b) for a, b in zip(before, after, strict=True)]
    check_packing(root := fully_shard(Holder(tiny("bloom"))), PackedCollator())
    with pytest.raises(ValueError, match="see each other"):
        root(**PackedCollator()(rows()))
    return moved


class Holder(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, **batch):
        return self.lm(**batch)


def test_the_check_leaves_a_sharded_model_sharded():
    assert on_ranks(2, trained_after_a_check) == [[True] * 42] * 2


def wrapped_gradients():
    """Return the gradients of one step of packs under each wrapper."""
    found = []
    for wrap in (DistributedDataParallel, fully_shard):
        steps = Loader(TAGGED, Packs(60), step_size=5, causal=False).steps
        with pytest.raises(ValueError, match="RobertaForTokenClassification gives a sample other"):
            next(steps(mean_over="labels", model=wrap(tiny("roberta"))))
        use_packed_attention(model := tiny("roberta"))
        model = wrap(model)
        (step,) = steps(mean_over="labels", model=model)
        for batch, weight in step:
            (model(**batch).loss * weight).backward()
        gradients = [weight.grad for weight in model.parameters()]
        found.append([each.full_tensor() if wrap is fully_shard else each for each in gradients])
    return found


def test_steps_check_and_train_a_wrapped_model():
    model = tiny("roberta")
    cross_entropy(apart(model), torch.tensor(TAGS)).backward()
    expected = [weight.grad for weight in model.parameters()]
    assert_close(on_ranks(2, wrapped_gradients), [[expected] * 2] * 2)


def trainer_on_packs(model, samples, folder, collator=None):
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    return BatchSamplerTrainer(
        model,
        arguments(folder, per_device_train_batch_size=len(samples), **options),
        collator or PackedCollator(causal=False),
        samples,
        train_batch_sampler=Packs(64),
    )


@pytest.mark.parametrize("name", ENCODERS)
def test_the_trainer_takes_an_encoders_own_step_on_packs(name, tmp_path):
    model = tiny(name)
    cross_entropy(apart(model), torch.tensor(TAGS)).backward()
    expected = [w if w.grad is None else w - w.grad for w in model.parameters()]
    use_packed_attention(model := tiny(name))
    trainer_on_packs(model, TAGGED, tmp_path).train()
    assert_close(list(model.parameters()), expected)


@pytest.mark.parametrize(
    ("name", "auto", "causal"),
    [
        *((name, None, False) for name in ("roberta", "xlm-roberta", "modernbert", "esm")),
        ("deberta-v2", hf.AutoModelForTokenClassification, False),
        ("bert", None, True),
        ("bert", hf.AutoModelForSequenceClassification, False),
        ("llama", hf.AutoModelForSequenceClassification, True),
    ],
    ids=str,
)
def test_the_trainer_refuses_other_packs_before_the_first_step(name, auto, causal, tmp_path):
    trainer = trainer_on_packs(tiny(name, auto), TAGGED, tmp_path, PackedCollator(causal=causal))
    with pytest.raises(ValueError, match=r"do not pack this model|need causal=False"):
        trainer.train()
    assert_close(trainer.model.state_dict(), tiny(name, auto).state_dict())


def test_qwen2_vl_keeps_the_positions_of_its_images():
    model, samples, expected = tiny_qwen2_vl(), [], []
    for text, side in zip(TEXTS[1:], (4, 0, 6, 4), strict=True):
        ids = torch.tensor([[2, *[3] * (side * side // 4), *text]])
        inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 3).long()}
        sample = {key: value[0] for key, value in inputs.items()}
        if side:
            grid = {"image_grid_thw": torch.tensor([[1, side, side]])}
            sample["position_ids"] = model.model.get_rope_index(**inputs, **grid)[0][:, 0]
            images = grid | {"pixel_values": torch.randn(side * side, 1176)}
            inputs, sample = inputs | images, sample | images
        samples.append(sample)
        expected.append(model(**inputs).logits[0])
    batch = default_collator(Budget(999), 1, True)(samples)
    assert_close(model(**batch).logits[batch["attention_mask"] == 1], torch.cat(expected))
    use_packed_attention(model)
    pack = default_collator(Packs(999), None, True)(samples)
    assert_close(model(**pack).logits[0], torch.cat(expected))


def test_only_the_tokens_of_an_image_see_ahead_in_gemma_3():
    model = tiny_gemma_3()
    texts = [[2, 3, 3, 3, 3, *TEXTS[3]], TEXTS[0][:7], [2, 9, 9, 3, 3, 3, 3, *TEXTS[2]]]
    samples = [
        {"input_ids": ids, "token_type_ids": (ids == 3).long()}
        | ({"pixel_values": torch.randn(1, 3, 8, 8)} if 3 in ids else {})
        for ids in map(torch.tensor, texts)
    ]
    alone = [{k: v[None] if v.ndim == 1 else v for k, v in each.items()} for each in samples]
    expected = with_gradients(model, torch.cat([model(**each).logits[0] for each in alone]))
    collator = PackedCollator(rules={"pixel_values": Concat()})
    with pytest.raises(ValueError, match=r"see each other\. Try use_packed_attention"):
        check_packing(model, collator)
    use_packed_attention(model)
    assert_close(with_gradients(model, model(**collator(samples)).logits[0]), expected)


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
        ("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel),
    ],
    ids=["distilgpt2", "MiniLM"],
)
def test_real_weights(name, auto):
    sentences = ["The cat sat on the mat.", "Hello there", "Packs waste no compute on padding."]
    texts = hf.AutoTokenizer.from_pretrained(name)(sentences)["input_ids"]
    model = auto.from_pretrained(name)
    expected = with_gradients(model, apart(model, texts))
    use_packed_attention(model)
    assert_close(with_gradients(model, in_a_pack(model, texts)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_values": {"input_ids": 49}}, None),
        ({}, "pad_token_id, 49, and not with 0"),
        ({"pad_values": {"input_ids": 49}, "side": "left"}, "Pad on the right"),
        ({"pad_values": {"input_ids": 49}, "side": "left", "position_ids": True}, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("regime", [NativeLength(), FixedLength(8)], ids=str)
def test_the_check_of_padding_on_a_gpt2_classifier(options, message, regime):
    model = tiny("gpt2", hf.AutoModelForSequenceClassification, pad_token_id=49).train()
    collator = DynamicCollator(masks={"input_ids": "attention_mask"}, regime=regime, **options)
    fault = padding_fault(model, collator, rows([[5, 6, 7, 8, 9, 10], [11, 12, 13]]))
    assert message in fault if message else fault is None
    assert model.training


def test_the_check_of_padding_is_not_misled_by_random_masking():
    def masking(samples):
        batch = DynamicCollator(masks={"input_ids": "attention_mask"})(samples)
        return batch | {"input_ids": torch.randint_like(batch["input_ids"], 50)}

    assert padding_fault(tiny("bert"), masking, rows()) is None


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_the_check_of_padding_on_speech(norm):
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 4), "conv_stride": (5, 4)}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **convolutions, feat_extract_norm=norm))
    clips = [{"input_values": torch.randn(n), "labels": [5, 6]} for n in (900, 410)]
    generator = torch.get_rng_state()
    fault = padding_fault(model, DynamicCollator(masks={"input_values": "attention_mask"}), clips)
    assert torch.get_rng_state().equal(generator)
    assert "batches of one sample" in fault if norm == "group" else fault is None
