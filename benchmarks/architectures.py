"""Try `unpad` and packed attention on every text architecture that can be built small.

Each is right, refused or wrong, on batches that the checks have not seen: `unpad` in outputs, loss
and gradients, and packs in outputs. Name some architectures to try only those.
"""

import contextlib
import copy
import sys
import warnings
from collections import Counter
from functools import partial

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from omniloader import PackedCollator
from omniloader.integrations.transformers import unpad, use_packed_attention

SIZES = {
    "vocab_size vocab_size_per_layer_input": 128,
    "hidden_size embedding_size word_embed_proj_dim intermediate_size intermediate_size_mlp": 32,
    "moe_intermediate_size shared_expert_intermediate_size ffn_dim hidden_dim d_ff": 32,
    "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window local_attention": 8,
    "num_hidden_layers num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_attention_heads num_key_value_heads num_experts_per_tok moe_k": 2,
    "pad_token_id bos_token_id eos_token_id n_group topk_group first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size": 4,
    "mamba_chunk_size chunk_size mamba_d_head mamba_head_dim": 16,
    "num_kv_shared_layers": 0,
    "initializer_range": 0.1,
}
SMALL = {name: size for names, size in SIZES.items() for name in names.split()}
HEADS = {
    hf.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    hf.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


def small_model(name, auto, left_out):
    default = hf.AutoConfig.for_model(name).get_text_config()
    options = {
        default.attribute_map.get(key, key): size
        for key, size in SMALL.items()
        if key not in left_out and key in vars(default).keys() | default.attribute_map.keys()
    }
    if len(kinds := sorted(set(vars(default).get("layer_types") or ()))) > 1:
        options["layer_types"] = (kinds * 4)[:4]
    config = type(default)(**options)
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > 2e7:
            raise ValueError("too large")
    torch.manual_seed(0)
    return auto.from_config(config).eval()


def batches():
    """Yield rows with nested prefixes, padded on the right, the left, both sides and inside."""
    tokens = torch.randint(5, 100, (5, 40), generator=torch.Generator().manual_seed(1))
    tokens[1:3, :14], tokens[2, 14:22] = tokens[0, :14], tokens[1, 14:22]
    places, lengths = torch.arange(40), torch.tensor([36, 30, 33, 3, 17])[:, None]
    for starts in (0 * lengths, 40 - lengths, torch.tensor([2, 2, 2, 9, 0])[:, None], None):
        if starts is None:
            ids, mask = tokens, (places < lengths) & (places != 5)
        else:
            ids = tokens.gather(1, (places - starts) % 40)
            mask = (places >= starts) & (places < starts + lengths)
        labels = ids.where(mask & torch.nn.functional.pad(mask, (1, -1)), -100)
        yield {"input_ids": ids.where(mask, 1), "attention_mask": mask.long(), "labels": labels}


def results(model):
    found = []
    for batch in batches():
        model.zero_grad()
        output = model(**batch)
        output.loss.backward()
        gradients = [w.grad.flatten() for w in model.parameters() if w.grad is not None]
        found += [output.logits[batch["attention_mask"] == 1], output.loss, torch.cat(gradients)]
    return found


def refusal(change, model):
    try:
        change(model)
    except ValueError as error:
        return str(error).partition("The cause: ")[2][:100]
    return None


def samples_results(model, packed):
    """Return the logits of the first batch's rows, run in one pack or each alone."""
    batch = next(batches())
    rows = [ids[mask == 1] for ids, mask in zip(*list(batch.values())[:2], strict=True)]
    if packed:
        return [model(**PackedCollator(causal=False)([{"input_ids": x} for x in rows])).logits[0]]
    return [torch.cat([model(input_ids=ids[None]).logits[0] for ids in rows])]


def verdict(build, change, plain, changed):
    model = build()
    cause, coarse_cause = refusal(change, model), refusal(change, build().bfloat16())
    if cause:
        return ("refused", cause) if coarse_cause else ("wrong", f"only in bfloat16: {cause}")
    expected = plain(build())
    try:
        actual = changed(model)
    except Exception as error:
        return "wrong", repr(error)[:200]
    # On its padding, a plain model may get gradients that are not numbers.
    pairs = [(a[b.isfinite()], b[b.isfinite()]) for a, b in zip(actual, expected, strict=True)]
    errors = [((a - b).norm() / b.norm()).item() for a, b in pairs]
    if not all(error < 1e-3 for error in errors):
        return "wrong", errors
    return "right", f"but refused in bfloat16: {coarse_cause}" if coarse_cause else ""


def builder(name):
    auto = next(auto for auto in HEADS if name in HEADS[auto])
    for left_out in ((), ("head_dim",)):  # some derive it from other sizes
        with contextlib.suppress(Exception):
            results(small_model(name, auto, left_out))
            return partial(small_model, name, auto, left_out)
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    alone, in_a_pack = (partial(samples_results, packed=packed) for packed in (False, True))
    ways = {unpad: (results, results), use_packed_attention: (alone, in_a_pack)}
    counts = Counter()
    for name in sys.argv[1:] or sorted({name for names in HEADS.values() for name in names}):
        build = builder(name)
        for change, runs in ways.items():
            kind, details = verdict(build, change, *runs) if build else ("not built", "")
            counts[f"{change.__name__}: {kind}"] += 1
            print(name, change.__name__, kind, details, flush=True)
    print(dict(sorted(counts.items())))
