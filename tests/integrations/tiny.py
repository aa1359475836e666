"""Tiny transformers models with random weights, for the tests of packs and of `unpad`."""

import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 1,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 16},
    "gemma3_text": GROUPED | MIXED,
    "qwen2": GROUPED | MIXED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
ENCODERS = {
    "bert": NO_DROPOUT,
    "roberta": NO_DROPOUT,
    "xlm-roberta": NO_DROPOUT,
    "modernbert": {"local_attention": 16},
    "esm": NO_DROPOUT | {"mask_token_id": 4, "token_dropout": True},
}
EXPERTS = {
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
}


def tiny(name, auto=None, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        name, **SMALL | (DECODERS | ENCODERS | EXPERTS).get(name, {}) | options
    )
    default = hf.AutoModelForTokenClassification if name in ENCODERS else hf.AutoModelForCausalLM
    return (auto or default).from_config(config).eval()


def tiny_qwen2_vl():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    config = hf.Qwen2VLConfig(
        text_config=SMALL | {"rope_parameters": rope, "num_key_value_heads": 1},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        image_token_id=3,
    )
    return hf.Qwen2VLForConditionalGeneration(config).eval()


def tiny_gemma_3():
    torch.manual_seed(0)
    config = hf.Gemma3Config(
        text_config=SMALL | GROUPED | MIXED,
        vision_config=SMALL | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=3,
    )
    model = hf.Gemma3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


class Largest(TorchDispatchMode):
    """Notes the most elements in the memory of any tensor that is made."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
        return result
