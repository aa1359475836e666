"""A model under `unpad` gives the outputs and gradients of the same model without it."""

import copy
import inspect
import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from omniloader import Budget, Loader, Packs
from omniloader.integrations.transformers import token_counts, unpad
from tests.integrations.tiny import (
    DECODERS,
    ENCODERS,
    GROUPED,
    Largest,
    assert_close,
    tiny,
    tiny_gemma_3,
    tiny_qwen2_vl,
)
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")

PAD = 1
HEADS = {
    "language": lambda name: hf.AutoModelForMaskedLM if name in ENCODERS else None,
    "classes": lambda name: hf.AutoModelForSequenceClassification,
    "tags": lambda name: hf.AutoModelForTokenClassification,
}


def text(length, seed):
    return [5 + seed % 40, *np.random.default_rng(seed).integers(5, 50, length - 1).tolist()]


# The shared prompt is longer than the models' windows.
PAIRS = [(text(20, 0), text(9, 1)), (text(6, 2), text(3, 3)), (text(20, 0), text(4, 4))]
ROWS = [prompt + answer for prompt, answer in PAIRS]


def padded(rows=ROWS, side="right"):
    """Pad rows on one side, or pairs on both, as GRPO does."""
    if side == "both":
        prompts, answers = zip(*rows, strict=True)
        first, second = padded(prompts, "left"), padded(answers, "right")
        return {key: torch.cat([first[key], second[key]], 1) for key in first}
    rows = [torch.tensor(row) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, PAD, side)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def labelled(batch, classes=50):
    """Label each real token that follows a real one."""
    mask = batch["attention_mask"].bool()
    follows = mask & torch.nn.functional.pad(mask, (1, -1))
    return batch | {"labels": (batch["input_ids"] % classes).where(follows, -100)}


def results(model, batch, **options):
    """Return the outputs at real places, the loss, and the gradients."""
    model.zero_grad()
    output, mask = model(**batch, **options), batch["attention_mask"].bool()
    main = output.logits if "logits" in output else output.last_hidden_state
    assert main.isfinite().all()
    main = main[mask] if main.ndim == 3 else main
    loss = output.get("loss", torch.zeros(()))
    (loss + (main * torch.linspace(-1, 1, main.numel()).view(main.shape)).mean()).backward()
    return main, loss, gradients(model)


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def pair(name, auto=None, **options):
    return tiny(name, auto, **options).train(), unpad(tiny(name, auto, **options).train())


def messages(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(each.message) for each in caught if str(each.message).startswith("unpad")]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, "qwen3_moe"])
def test_outputs_and_gradients_equal_the_plain_models(name, head):
    if (name, head) == ("gemma3_text", "tags"):  # transformers has none, so use its generic one
        bases = hf.modeling_layers.GenericForTokenClassification, hf.Gemma3PreTrainedModel
        torch.manual_seed(0)
        plain = type("Gemma3ForTokenClassification", bases, {})(tiny(name).config).eval()
        model = unpad(copy.deepcopy(plain))
    else:
        plain, model = pair(name, HEADS[head](name), classifier_dropout=0.0)
    for side in ("right", "left", "both"):
        batch = padded(PAIRS if side == "both" else ROWS, side)
        classes = {"labels": torch.tensor([0, 1, 1])}
        batch = batch | classes if head == "classes" else labelled(batch, 2)
        before = token_counts(model)["computed"]
        assert_close(results(model, batch), results(plain, batch))
        computed = token_counts(model)["computed"] - before
        if name in ENCODERS and head == "classes" and side != "right":
            assert computed == batch["input_ids"].numel()  # the head reads the first place
        else:  # on the left, the two prompts have other positions
            assert computed == 62 - 20 * (name not in ENCODERS and side != "left")


@pytest.mark.parametrize("name", ["mistral", "gpt2", "modernbert"])
def test_random_trees_with_padding_anywhere(name):
    plain, model = pair(name, hf.AutoModel)
    for seed in range(25):
        rng, rows = np.random.default_rng(seed), [[]]
        for _ in range(rng.integers(2, 9)):
            stem = rows[rng.integers(len(rows))]
            stem = stem[: rng.integers(len(stem) // 2, len(stem) + 1)]
            # A row may be empty, or another's prefix, or have padding inside it.
            tokens = [PAD, 5, 6, 7, 8, 9] if seed % 3 == 0 else [5, 6]
            rows.append(stem + rng.choice(tokens, rng.integers(0, 20)).tolist())
        batch = padded([[*row, PAD] for row in rows[seed % 5 > 0 :]], rng.choice(["left", "right"]))
        if seed % 2:
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        assert_close(results(model, batch), results(plain, batch))
    counts = token_counts(model)
    assert counts["computed"] < counts["real"] * (0.8 if name in DECODERS else 1.05)


def test_nested_prefixes_are_computed_once():
    rows = [text(40, 0) + text(20, 1 + i // 2) + text(10, 3 + i) for i in range(4)]
    plain, model = pair("llama")
    batch = labelled(padded(rows))
    assert_close(results(model, batch), results(plain, batch))
    assert token_counts(model) == {"padded": 280, "real": 280, "computed": 120}


def test_a_row_may_be_anothers_prefix():
    plain, model = pair("llama")
    batch = padded([text(8, 0), text(8, 0) + text(5, 1), text(8, 0)])
    assert_close(results(model, batch), results(plain, batch))
    assert token_counts(model)["computed"] == 13


def test_left_padding_keeps_learnt_positions():
    plain, model = pair("gpt2")
    batch = padded([text(3, 0), text(7, 1)], "left")
    assert_close(results(model, batch), results(plain, batch))
    assert token_counts(model)["computed"] == 10


def test_the_balancing_loss_and_hidden_states_are_kept():
    plain, model = pair("qwen3_moe", router_aux_loss_coef=1.0)
    batch, options = labelled(padded()), {"output_router_logits": True}
    assert_close(results(model, batch, **options), results(plain, batch, **options))
    actual, expected = (each(**batch, output_hidden_states=True) for each in (model, plain))
    mask = batch["attention_mask"].bool()
    assert_close(*([x[mask] for x in each.hidden_states] for each in (actual, expected)))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_head_runs_on_real_tokens(name):
    model, shapes = unpad(tiny(name, HEADS["language"](name))), []
    model.get_output_embeddings().register_forward_hook(lambda *args: shapes.append(args[2].shape))
    assert model(**labelled(padded())).logits.shape == (3, 29, 50)
    assert shapes == [(1, 62, 50)]


def test_an_end_token_that_the_mask_hides_is_still_learnt():
    plain, model = pair("llama")
    batch = labelled(padded())
    batch["labels"][1, len(ROWS[1])] = PAD
    assert_close(results(model, batch), results(plain, batch))
    assert token_counts(model)["computed"] == 42


def test_positions_alone_keep_a_packs_samples_apart_as_in_flash_attention():
    plain, model = pair("llama")
    pack = hf.DataCollatorWithFlattening()([{"input_ids": row} for row in ROWS])
    with Largest() as largest:
        logits = model(**pack).logits
    assert_close(logits, plain(**pack, use_cache=False).logits)
    assert largest.size < 62 * 62


def test_attention_weights_come_from_the_models_own_attention():
    plain, model = tiny("llama"), tiny("llama")
    for each in (plain, model):
        each.set_attn_implementation("eager")
    found = [each(**padded(), output_attentions=True).attentions for each in (unpad(model), plain)]
    assert len(found[0]) == 2
    assert_close(*found)
    model.set_attn_implementation("eager")
    assert "another attention" in messages(lambda: model(**padded()))[0]
    unpad(model)(**padded())
    assert token_counts(model)["computed"] == 2 * 87 + 42


@pytest.mark.parametrize("unpad_first", [False, True])
def test_accelerate_can_add_mixed_precision_and_take_it_off(unpad_first):
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    try:
        model = accelerator.prepare(unpad(tiny("llama")) if unpad_first else tiny("llama"))
        model = accelerator.unwrap_model(unpad(model), keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(True)
    assert model.generate(**padded(side="left"), max_new_tokens=1).shape == (3, 30)
    assert model(*padded().values()).logits.shape == (3, 29, 50)
    assert token_counts(model)["computed"] == 42


def test_a_step_of_generation_compiles_as_one_graph():
    plain, model = (each.eval() for each in pair("llama"))
    compiled, ids = torch.compile(model, backend="eager", fullgraph=True), torch.tensor([[5], [6]])
    with torch.no_grad():
        found = [m(ids, cache=hf.StaticCache(plain.config, 8)).logits for m in (compiled, plain)]
    assert_close(*found)


def test_sizes_that_coincide():
    plain, model = pair("llama")  # 8 rows and 8 tokens; 16 places and 16 hidden values
    batch = padded([text(8, 0) + [PAD] * 8] * 8)
    assert_close(results(model, batch), results(plain, batch))
    assert token_counts(model)["computed"] == 8


def test_a_classifier_without_a_pad_id_runs_padded_until_it_has_one():
    plain, model = pair("llama", hf.AutoModelForSequenceClassification, pad_token_id=None)
    one = padded([[*ROWS[1], PAD, PAD]])
    assert_close(results(model, one), results(plain, one))
    plain.config.pad_token_id = model.config.pad_token_id = PAD
    assert_close(results(model, padded()), results(plain, padded()))
    assert token_counts(model)["computed"] == 11 + 42


def test_positional_arguments_tuples_and_some_logits():
    plain, model = pair("llama")
    ids, mask = padded(side="left").values()
    for options in ({"logits_to_keep": 2}, {"logits_to_keep": torch.tensor([27, 28])}, {}):
        actual, expected = (
            each(ids, mask, return_dict=False, **options) for each in (model, plain)
        )
        assert len(actual) == len(expected)
        assert_close(actual[0][:, -2:], expected[0][:, -2:])
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)


def test_equal_rows_keep_their_own_dropout():
    batch = padded([text(9, 0), text(9, 0), text(2, 1)])
    encoder = unpad(tiny("bert", hf.AutoModel, hidden_dropout_prob=0.5).train())
    assert not torch.equal(*encoder(**batch).last_hidden_state[:2])
    for options in ({"embd_pdrop": 0.5}, {"attn_pdrop": 0.5}):
        decoder = unpad(tiny("gpt2", **options).train())
        said = messages(lambda: [decoder(**batch) for _ in "ab"])  # noqa: B023
        assert ["dropout is active" in each for each in said] == [True]
        assert not torch.equal(*decoder(**batch).logits[:2])
        assert torch.equal(*unpad(decoder, share_prefixes=True)(**batch).logits[:2])
    never = unpad(unpad(tiny("llama"), share_prefixes=False))
    never(**batch)
    assert token_counts(never)["computed"] == 20


def test_equal_embeddings_of_other_ids_get_their_own_gradients():
    plain, model = pair("llama")
    for each in (plain, model):
        each.get_input_embeddings().weight.data[2:4] = 0.5
    batch = padded([[*text(5, 0), token, *text(9, 1)] for token in (2, 3)])
    assert_close(results(model, batch), results(plain, batch))


def test_given_embeddings_are_shared_only_if_equal_and_without_gradients():
    plain, model = pair("llama")
    mask = {"attention_mask": padded()["attention_mask"]}
    equal = plain.get_input_embeddings()(padded()["input_ids"]).detach().mul(64).round() / 64
    swapped = equal.clone()
    swapped[0, 0] = swapped[0, 0].flip(0)  # its sum stays the same
    for embeddings, trains, computed in (
        (equal, False, 42),
        (swapped, False, 62),
        (equal, True, 62),
    ):
        inputs = [embeddings.clone().requires_grad_(trains) for _ in "ab"]
        before = token_counts(model)["computed"]
        both = zip((model, plain), inputs, strict=True)
        assert_close(*((results(m, mask, inputs_embeds=x), x.grad) for m, x in both))
        assert token_counts(model)["computed"] - before == computed


def test_noise_is_scaled_as_when_padded():
    plain, model = pair("llama")
    found = []
    for each in (model, plain):
        hf.integrations.neftune.activate_neftune(each, 5.0)
        torch.manual_seed(0)
        found.append(results(each, labelled(padded())))
    assert_close(*found)
    assert token_counts(model)["computed"] == 62


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "wrapper"])
def test_two_passes_before_one_backward_pass(kind):
    plain, model = pair("gemma3_text")
    if kind == "wrapper":
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    batches = [labelled(padded()), labelled(padded([text(5, 7), text(12, 8)]))]
    for each in (plain, model):
        sum(each(**batch).loss for batch in batches).backward()
    assert_close(gradients(model), gradients(plain))
    assert token_counts(model)["computed"] == 42 + 17


@pytest.mark.parametrize("unpad_first", [False, True])
def test_lora_under_autocast(unpad_first):
    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    llama = partial(tiny, "llama", initializer_range=0.05)
    plain, batch = adapted(llama()), labelled(padded())
    model = adapted(unpad(llama())) if unpad_first else unpad(adapted(llama()))
    assert_close(results(model, batch), results(plain, batch))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (results(each, batch) for each in (model, plain))
    for a, b in zip([*actual[:2], *actual[2]], [*expected[:2], *expected[2]], strict=True):
        assert (a - b).float().norm() < 0.03 * b.float().norm()
    assert token_counts(model)["computed"] == 2 * 42


def test_soft_prompts_before_left_padding():
    found, batch = [], labelled(padded(side="left"))
    for model in pair("mistral"):
        torch.manual_seed(0)
        model = get_peft_model(
            model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
        (loss := model(**batch).loss).backward()
        found.append((loss, gradients(model)))
    assert_close(*found)
    assert token_counts(model)["computed"] == 62 + 9


def test_copies_are_unpadded_and_checkpoints_are_not(tmp_path):
    plain, model = pair("llama")
    batch = labelled(padded())
    copies = [copy.deepcopy(unpad(model)), pickle.loads(pickle.dumps(model))]
    for each, folder in ((model, "a"), (plain, "b")):
        each.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "b").iterdir():
        assert (tmp_path / "a" / file.name).read_bytes() == file.read_bytes()
    torch.nn.init.zeros_(model.lm_head.weight)
    for each in copies:
        assert_close(results(each, batch), results(plain, batch))
        assert token_counts(each)["computed"] == 42


def test_new_shapes_stop_causing_compilations():
    (plain, model), counter = pair("mistral"), CompileCounterWithBackend("aot_eager")
    compiled, frames = torch.compile(model, backend=counter), []
    for i in range(6):
        rows = [text(9, 0) + text(12 + 3 * i, 1), text(9, 0) + text(2, 2), *[text(3, 3)] * (1 + i)]
        batch = labelled(padded(rows))
        assert_close(results(compiled, batch), results(plain, batch))
        frames.append(counter.frame_count)
    assert 0 < frames[2] == frames[-1]
    assert token_counts(model)["computed"] < token_counts(model)["real"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {"use_cache": True}, "asks for a cache"),
        (lambda batch: {"output_attentions": True}, "asks for attention weights"),
        (lambda batch: {"labels": batch["input_ids"]}, "predicted from a padded place"),
        (lambda batch: {"attention_mask": torch.ones(3, 1, 29, 29).bool()}, "not one flag"),
        (
            lambda batch: {"attention_mask": None, "position_ids": torch.arange(29)[None] % 9},
            "rows are packs",
        ),
    ],
)
def test_a_call_that_cannot_be_exact_runs_padded_and_says_so_once(change, message):
    plain, model = pair("llama", use_cache=False)
    batch = padded() | change(padded())
    said = messages(lambda: [assert_close(model(**batch)[0], plain(**batch)[0]) for _ in "ab"])
    assert [message in each for each in said] == [True]
    assert token_counts(model)["computed"] == 2 * 87


def test_a_classifier_that_would_read_another_pad_id_runs_padded():
    plain, model = pair("gpt2", hf.AutoModelForSequenceClassification, pad_token_id=2)
    (said,) = messages(lambda: assert_close(results(model, padded()), results(plain, padded())))
    assert "pad_token_id" in said


def test_generation_is_unchanged_and_the_missing_cache_says_why():
    plain, model = (each.eval() for each in pair("mistral"))
    batch = padded(side="left")
    for options in ({}, {"cache_implementation": "static"}, {"use_cache": False}):
        generate = [
            partial(m.generate, **batch, max_new_tokens=4, **options) for m in (model, plain)
        ]
        assert generate[0]().equal(generate[1]())
        assert not messages(generate[0]) or options == {"use_cache": False}
    with pytest.raises(AttributeError, match="unless the call passes use_cache=True"):
        model(batch["input_ids"][:, :1], cache=model(**batch).cache)


def test_no_tensor_has_a_cell_for_each_pair_of_places():
    model, prompt = unpad(tiny("mistral", hf.AutoModel)), text(600, 0)
    with Largest() as largest:
        model(**padded([prompt + text(400, 1), prompt + text(300, 2), prompt[:50]]))
    assert largest.size <= 3 * 1000 * 32


def test_images_in_qwen2_vl_are_shared_only_if_equal():
    plain, model = tiny_qwen2_vl(), unpad(tiny_qwen2_vl())
    batch = padded([[2, 3, 3, 3, 3, *text(6, 0), *text(2 + i, i)] for i in range(3)] + [[9, 8]])
    first, second = torch.randn(2, 16, 1176)
    batch |= {
        "mm_token_type_ids": (batch["input_ids"] == 3).long(),
        "pixel_values": torch.cat([first, second, first]),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 3),
    }
    assert_close(results(model, labelled(batch)), results(plain, labelled(batch)))
    assert token_counts(model)["computed"] == token_counts(model)["real"] - 11


def test_images_in_gemma_3_still_see_ahead():
    plain, model = tiny_gemma_3(), unpad(tiny_gemma_3())
    batch = labelled(padded([[2, 3, 3, 3, 3, *row] for row in ROWS]))
    batch |= {
        "token_type_ids": (batch["input_ids"] == 3).long(),
        "pixel_values": torch.randn(1, 3, 8, 8).expand(3, -1, -1, -1),
    }
    (said,) = messages(lambda: assert_close(results(model, batch), results(plain, batch)))
    assert "mask of its own" in said
    assert token_counts(model)["computed"] == 77


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
        ("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel),
    ],
    ids=["distilgpt2", "MiniLM"],
)
def test_real_weights(name, auto):
    sentences = ["The cat sat on the mat.", "Hello there", "The cat sat on the old wall all day."]
    batch = padded(hf.AutoTokenizer.from_pretrained(name)(sentences)["input_ids"])
    model = auto.from_pretrained(name)
    expected = results(model, batch)
    assert_close(results(unpad(model), batch), expected)
    assert token_counts(model)["computed"] <= token_counts(model)["real"]
    unpad(auto.from_pretrained(name, dtype=torch.bfloat16))  # rounding is no reason to refuse


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "auto", "options", "cause"),
    [
        ("bert", hf.AutoModelForQuestionAnswering, {}, "read the padded places"),
        (
            "lfm2",
            None,
            GROUPED | {"layer_types": ["conv", "full_attention"]},
            "not attention|mixes",
        ),
        ("bloom", None, {}, "AttentionInterface"),
        ("llama4_text", None, GROUPED | {"intermediate_size_mlp": 8}, "place in the row"),
        ("t5", hf.AutoModelForSeq2SeqLM, {"d_ff": 8}, "an encoder and a decoder"),
    ],
    ids=str,
)
def test_other_models_are_refused_and_left_as_they_were(name, auto, options, cause, dtype):
    model = tiny(name, auto, **options).to(dtype)
    before, attention = set(vars(model)), model.config._attn_implementation
    with pytest.raises(ValueError, match=f"Loader and a Budget. The cause: .*({cause})"):
        unpad(model)
    assert (set(vars(model)), model.config._attn_implementation) == (before, attention)
    assert not any(each._forward_pre_hooks for each in model.modules())


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="no transformers model of text in Linear"):
        unpad(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="a model or a Trainer, got str"):
        unpad("gpt2")
    with pytest.raises(TypeError, match="share_prefixes must be"):
        unpad(tiny("llama"), share_prefixes="no")
    with pytest.raises(ValueError, match="call unpad"):
        token_counts(tiny("llama"))
    with pytest.raises(RuntimeError, match="torchrun"):
        unpad(tiny("llama"))._replicate_for_data_parallel()(**padded())


def test_the_check_changes_nothing_and_waits_for_the_weights():
    with torch.device("meta"):
        waiting = [unpad(tiny("bert", auto)) for auto in (None, hf.AutoModelForQuestionAnswering)]
    for model, auto in zip(waiting, (None, hf.AutoModelForQuestionAnswering), strict=True):
        loaded = tiny("bert", auto)
        for name, buffer in loaded.named_buffers():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        model.load_state_dict(loaded.state_dict(), assign=True)
    tagger, answerer = waiting
    generator = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        found = results(tagger, padded())
    assert torch.get_rng_state().equal(generator)
    assert len(found[2]) == len(list(tagger.parameters()))
    assert token_counts(tagger) == {"padded": 87, "real": 62, "computed": 62}
    with pytest.raises(ValueError, match="read the padded places"):
        answerer(**padded())


@pytest.mark.parametrize("policy", [Budget(128), Packs(128)], ids=str)
def test_steps(policy):
    plain, model = pair("llama")
    plain(**labelled(padded())).loss.backward()
    loader = Loader(ROWS, policy, step_size=3, pad_id=PAD, causal=True)
    (step,) = loader.steps(mean_over="next_tokens", model=model)
    for batch, weight in step:
        (model(**batch).loss * weight).backward()
    assert_close(gradients(model), gradients(plain))


def test_map_shares_the_question_among_its_choices():
    plain, model = (each.eval() for each in pair("llama", hf.AutoModelForSequenceClassification))
    rows = [text(20, i // 4) + text(1 + i % 4, i) for i in range(8)]
    loader = Loader(rows, Budget(100), pad_id=PAD, together=[i // 4 for i in range(8)])
    scores = loader.map(lambda batch: model(**batch).logits)
    assert_close(torch.stack(list(scores)), plain(**padded(rows)).logits)
    assert token_counts(model)["computed"] == 60


def sharded(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def gradients_on_a_rank():
    # The second rank has nothing to save, so it runs padded.
    rows = [text(7, 0), text(7, 1)] if torch.distributed.get_rank() else ROWS
    found = []
    for wrap in (DistributedDataParallel, sharded):
        for model in (wrap(unpad(tiny("llama"))), unpad(wrap(tiny("llama")))):
            weights = list(model.parameters())
            model(**labelled(padded(rows))).loss.backward()
            found.append([w.grad.full_tensor() if wrap is sharded else w.grad for w in weights])
    return found, token_counts(model)["computed"]


def test_ddp_and_fsdp():
    plain = tiny("llama")
    for rows in (ROWS, [text(7, 0), text(7, 1)]):
        (plain(**labelled(padded(rows))).loss / 2).backward()
    expected = [gradients(plain)] * 4
    assert_close(on_ranks(2, gradients_on_a_rank), [(expected, 42), (expected, 14)])
