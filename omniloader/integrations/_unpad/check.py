"""Checking that a model gives the same results with `unpad` as without it."""

import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omniloader._tensors import IGNORE_INDEX
from omniloader.attention._running import (
    Run,
    class_names,
    is_coarse,
    keeps_apart,
    name_of,
    random_tokens,
    trial,
)
from omniloader.integrations._attention import NAME, attention_set_to
from omniloader.integrations._unpad.calls import Unpadding

# What a few tokens of text cannot show, by the pattern of the settings that switch it on.
_UNSEEN = {
    "is_encoder_decoder": "it has an encoder and a decoder",
    "attn_temperature_tuning": "its attention depends on a token's place in the row",
    "output_attentions": "its configuration asks for attention weights",
    "layer_?drop": "it skips layers at random",
    "deepstack.*|cross_attention_layers|cross_layer_interval": "it adds images between its layers",
}
# The first two rows share a prefix, so that the distinct tokens are as many as the batch is wide.
_LENGTHS, _PREFIX, _WIDTH = (11, 9, 7, 2), 6, 23
_LIMIT, _LIMIT_IF_COARSE = 1e-4, 0.1  # of a difference, as a share of the outputs' size
_READS_PADDING = "its outputs or its loss read the padded places"


@contextmanager
def refusing(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"unpad cannot keep the results of {name_of(model)}. Leave it out, and batch the "
            f"samples by length with Loader and a Budget. The cause: {error}"
        ) from error


def check_config(model: Any) -> None:
    configs = [model.config, *(getattr(model.config, key) for key in model.config.sub_configs)]
    settings = [name for each in configs if each for name, is_on in each.to_dict().items() if is_on]
    for pattern, reason in _UNSEEN.items():
        if any(re.fullmatch(pattern, name) for name in settings):
            raise ValueError(reason)


def check_outputs(owner: Unpadding, within_forward: bool) -> None:
    """Raise an error if the model's results would change, and note which calls must run padded."""
    model, config = owner.model, owner.model.config.get_text_config()
    if name_of(model).endswith("ForSequenceClassification") and config.pad_token_id is None:
        return  # it takes no batch yet, but a trainer may still give it the id
    with refusing(model), _probing(owner), trial(model, within_forward) as run:
        # All passes come before any verdict, since the ranks of a sharded model wait for each.
        with attention_set_to(
            model, "sdpa" if owner.own_attention == NAME else owner.own_attention
        ):
            right, left, other_id, all_labelled = _batches(model, run)
            expected = [_outputs(run, each) for each in (right, left, all_labelled)]
        on_right, on_left, by_pad_id, for_labels = (
            _reads_padding(owner, partial(_outputs, run, each))
            for each in (right, left, other_id, all_labelled)
        )
        owner.reads_left_padding, leaks = on_left, _leaks(owner, run, right)
        actual = [_outputs(run, each) for each in (right, left, all_labelled)]
        has_flat_head = _head_takes_a_row(owner, run, right, expected[0])
        if owner.counts["computed"] == owner.counts["padded"]:
            raise ValueError("it does not pass its keyword arguments on to its layers")
        if leaks:
            raise ValueError("it mixes tokens outside attention, so its rows would see each other")
        if on_right or for_labels:
            raise ValueError(_READS_PADDING)
        if not all(map(partial(_agree, model), actual, expected)):
            raise ValueError("its outputs differ from those of the padded batch")
    owner.reads_left_padding |= on_left
    owner.reads_pad_id, owner.has_flat_head, owner.check = by_pad_id, has_flat_head, None


def check_pipeline(module: Any, owner: Unpadding) -> None:
    """Raise an error if a model of sentence-transformers reads what stands at padded places."""
    texts: Any = ["A cat.", "The padding of a short text is left out, so none may read it.", "Why?"]
    if hasattr(module, "encode_query"):
        method = module.encode_query
    elif "CrossEncoder" in class_names(module):
        method, texts = module.predict, [(text, text) for text in texts]
    else:
        return

    def outputs() -> list[Tensor]:
        return [torch.as_tensor(x).to_dense() for x in method(texts, show_progress_bar=False)]

    with refusing(module), _probing(owner), trial(module):
        if _reads_padding(owner, outputs):
            raise ValueError(_READS_PADDING)


@contextmanager
def _probing(owner: Unpadding) -> Iterator[None]:
    """Keep what a probe sets, counts and says from lasting."""
    before = dict(vars(owner))
    owner.check, owner.share_prefixes, owner.counts, owner.said = None, None, Counter(), set()
    # Asked for hidden states, transformers adds hooks for good, and the model no longer pickles.
    flag = "_output_capturing_hooks_installed"
    modules = {each: ({*each._forward_hooks}, flag in vars(each)) for each in owner.model.modules()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        vars(owner).update(before)
        for module, (hooks, had_flag) in modules.items():
            for key in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[key]
            if not had_flag:
                vars(module).pop(flag, None)


def _batches(model: Any, run: Run) -> list[dict[str, Any]]:
    """Return a batch padded on the right, on the left, with another id, and with labels on it."""
    config, tokens = model.config.get_text_config(), random_tokens(model, len(_LENGTHS), _WIDTH)
    tokens[1, :_PREFIX] = tokens[0, :_PREFIX]
    mask = torch.arange(_WIDTH) < torch.tensor(_LENGTHS)[:, None]
    pad_id = min(getattr(config, "pad_token_id", None) or 0, config.vocab_size - 1)
    batch = {"input_ids": tokens.where(mask, pad_id), "attention_mask": mask.long()}
    options: dict[str, Any] = {"output_hidden_states": True, "return_dict": True}
    if hasattr(config, "output_router_logits"):
        options["output_router_logits"] = True
    if "start_positions" in inspect.signature(model.forward).parameters:
        options["start_positions"] = options["end_positions"] = torch.ones(len(mask)).long()
    everywhere = {}
    try:
        logits = run(batch | options).get("logits")
    except Exception as error:
        raise ValueError(f"it does not run on a batch of text alone ({error})") from error
    if logits is not None and logits.shape[:-1] == mask.shape:
        everywhere["labels"] = tokens % logits.shape[-1]
        batch["labels"] = everywhere["labels"].where(mask, IGNORE_INDEX)
        batch["labels"][0, 0] = IGNORE_INDEX
    left = {name: each.roll(3, 1) for name, each in batch.items()}
    if "labels" in left:
        left["labels"][:, 3] = IGNORE_INDEX
    return [
        each | options for each in (batch, left, batch | {"input_ids": tokens}, batch | everywhere)
    ]


def _outputs(run: Run, batch: Mapping[str, Any]) -> list[Tensor]:
    """Return the model's outputs. Of those that have an entry for each place, the real ones."""
    output, real = run(batch), batch["attention_mask"].bool()
    tensors = [x for each in output.values() for x in (each if type(each) is tuple else [each])]
    tensors = [each.float().cpu() for each in tensors if torch.is_tensor(each)]
    return [_at_real_places(each, real) for each in tensors]


def _at_real_places(values: Tensor, real: Tensor) -> Tensor:
    if values.shape[1:3] == real.shape:  # some models carry several streams of hidden states
        values = values.movedim(0, 2)
    if values.shape[:2] == real.shape:
        return values[real]
    return values[real.flatten()] if values.shape[:1] == (real.numel(),) else values


def _reads_padding(owner: Unpadding, outputs: Callable[[], list[Tensor]]) -> bool:
    """Say whether any bit of the outputs depends on what stands at the padded places."""
    results = []
    for filler in (-1, 0):
        owner.filler = filler
        results.append(outputs())
    return not all(map(torch.equal, *results))


def _leaks(owner: Unpadding, run: Run, batch: dict[str, Any]) -> bool:
    """Say whether the tokens of the first and third row change the other rows' hidden states."""
    changed, real = batch["input_ids"].clone(), batch["attention_mask"].bool()
    changed[::2] = changed[::2].flip(0).roll(1, 1).where(real[::2], changed[::2])
    owner.share_prefixes = False  # so that the row keeps its order
    runs = [run(batch | {"input_ids": ids}) for ids in (batch["input_ids"], changed)]
    owner.share_prefixes = None
    before, after = (each.hidden_states[-1].float().cpu() for each in runs)
    moved = (after - before).norm(dim=-1).reshape(-1, *real.shape).amax(0) * real
    return not keeps_apart(owner.model, moved[1::2].max(), moved[::2].max())


def _head_takes_a_row(owner: Unpadding, run: Run, batch: Any, expected: list[Tensor]) -> bool:
    if owner.model.get_output_embeddings() is None:
        return False
    owner.has_flat_head = True
    try:
        return _agree(owner.model, _outputs(run, batch), expected)
    except (RuntimeError, ValueError, IndexError, AttributeError):  # it needs the batch's shape
        return False


def _agree(model: Any, actual: list[Tensor], expected: list[Tensor]) -> bool:
    def error(a: Tensor, b: Tensor) -> Tensor:
        # A score for each row may be near 0 by chance, so its rounding is measured against 1.
        size = b.norm(dim=-1) + (1 if b.numel() <= 4 * len(_LENGTHS) else 1e-9)
        return (a - b).norm(dim=-1) / size

    if [each.shape for each in actual] != [each.shape for each in expected]:
        return False
    errors = map(error, actual, expected)
    if is_coarse(model):  # rounding may then send a few tokens to other experts
        return all(each.median() <= _LIMIT_IF_COARSE for each in errors)
    return all(each.square().mean().sqrt() <= _LIMIT for each in errors)
