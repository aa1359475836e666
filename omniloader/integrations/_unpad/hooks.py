"""The places where `unpad` steps into a model: two `forward` methods, and the stack of layers."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.generic import TransformersKwargs

from omniloader._core.trees import lay_out
from omniloader._tensors import IGNORE_INDEX
from omniloader.attention import is_causal
from omniloader.integrations._attention import LateMask, attention_set_to, install
from omniloader.integrations._unpad.calls import (
    CACHES,
    Call,
    Unpadding,
    has_cache,
    implied_boundaries,
)
from omniloader.integrations._unpad.rows import LEAST_SAVING, Row, row_for

_CALL, _FOR_LAYERS = "unpad_call", "unpad_layers"  # the second is there only if the call unpads
_Function = TypeVar("_Function")
_uncompiled: Callable[[_Function], _Function] = torch.compiler.disable  # it follows the lengths


def add(model: Any, undo: ExitStack, check: Callable[[Unpadding, bool], None]) -> Unpadding:
    """Unpad `model`, with `check` still to be made, and tell `undo` how to reverse that."""
    own_attention = model.config.get_text_config()._attn_implementation
    install(model, undo)
    if "_unpad" in vars(model):
        return model._unpad
    if "_unpad" in vars(model.base_model):
        raise ValueError("its base model is unpadded already; call unpad on the whole model only")
    owner = Unpadding(model, _path_of_layers(model), own_attention)
    owner.check = check
    # PEFT and sentence-transformers call forward itself, so no hook would run. TRL replaces it.
    for module in {model, model.base_model}:
        added = {"forward": _Method(_Forward(type(module).forward), module), "_unpad": owner}
        added["_padded_forward"] = vars(module).get("forward")
        undo.callback(_restore, module, added, added["_padded_forward"])
        vars(module).update(added)
    undo.enter_context(model.register_forward_pre_hook(_before_model, with_kwargs=True))
    for layer in set(model.get_submodule(owner.layers)):
        undo.enter_context(layer.register_forward_pre_hook(_before_layer, with_kwargs=True))
        undo.enter_context(layer.register_forward_hook(_after_layer, with_kwargs=True))
    return owner


def _restore(module: nn.Module, added: dict[str, Any], forward: Any) -> None:
    for name in added:
        del vars(module)[name]
    if forward:
        module.forward = forward


def _path_of_layers(model: Any) -> str:
    """Return the name of the largest list of modules in the text model."""
    config = model.config.get_text_config()
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    inside = {*next(each for each in models if each.config is config).modules()}
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    sizes = {name: len([*each.modules()]) for name, each in lists.items() if each in inside}
    return max(sizes, key=sizes.__getitem__)


class _Method(partial[Any]):
    """A method that survives pickling, with the attributes by which Accelerate wraps one."""

    __func__ = __wrapped__ = property(lambda self: self.func)
    __signature__ = property(lambda self: inspect.signature(partial(self.func, *self.args)))


class _Forward:
    """A model's `forward`. It holds no model, since the copy of a method shares its function."""

    __signature__ = property(lambda self: inspect.signature(self.own))  # the Trainer reads it

    def __init__(self, own: Any) -> None:
        self.own, self.__name__ = own, "forward"

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = module._padded_forward or partial(type(module).forward, module)
        if _is_generation(kwargs):
            return forward(*args, **kwargs)
        owner, (call, kwargs) = module._unpad, _begin(module, args, kwargs)
        if kwargs.get("output_attentions"):  # only the model's own attention may give them
            with attention_set_to(owner.model, owner.own_attention):
                return forward(*args, **kwargs)
        if not call.unpads:
            return forward(*args, **kwargs)
        arguments = _by_name(module, args, kwargs)
        as_tuple = not _setting(module, arguments, "return_dict")
        step = _base_forward if module is owner.model.base_model else _outer_forward
        output = step(module, forward, call, arguments | {"return_dict": True})
        return output.to_tuple() if as_tuple else output


def _is_generation(kwargs: dict[str, Any]) -> bool:
    """It must meet nothing that is uncompiled, since `generate` may compile the model."""
    return has_cache(kwargs) and not torch.is_grad_enabled()


@_uncompiled
def _by_name(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(_parameters(type(module).forward), args, strict=False)), **kwargs)


@cache
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _setting(module: Any, arguments: dict[str, Any], name: str) -> Any:
    default = getattr(module.config.get_text_config(), name, None)
    return default if arguments.get(name) is None else arguments[name]


@_uncompiled
def _begin(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Call, dict[str, Any]]:
    """Return the call that `module` is part of, and `kwargs` with it. The outermost makes it."""
    if _CALL not in kwargs:
        owner, arguments = module._unpad, _by_name(module, args, kwargs)
        if owner.check:
            owner.check(owner, True)
        kwargs = kwargs | implied_boundaries(arguments) | {_CALL: Call(owner, arguments)}
    return kwargs[_CALL], kwargs


def _before_model(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(model, "_is_replica", False):
        raise RuntimeError(
            "unpad does not work under nn.DataParallel. Launch a process for each GPU with "
            "torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )
    return args, kwargs if _is_generation(kwargs) else _begin(model, args, kwargs)[1]


def _outer_forward(model: Any, forward: Any, call: Call, arguments: dict[str, Any]) -> Any:
    """Run the head of a language model, and its loss, on one row of the real tokens."""
    if (row := _row_for_head(model, call, arguments)) is None:
        return forward(**arguments)
    output = forward(**arguments)
    return type(output)(**{**output, "logits": row.spread(output.logits)})


@_uncompiled
def _row_for_head(model: Any, call: Call, arguments: dict[str, Any]) -> Row | None:
    """Put the labels in one row, if transformers' own head and loss are to get all the tokens."""
    own, real, kept = type(model).forward, call.real.numpy(), arguments.get("logits_to_keep")
    known = {*_parameters(own), *TransformersKwargs.__annotations__, "shift_labels", "return_dict"}
    is_stock = own.__module__.startswith("transformers.") and "_loss_function" not in vars(model)
    if not (call.owner.has_flat_head and is_stock and arguments.keys() <= known | {_CALL}):
        return None
    if torch.is_tensor(kept) or kept or real.mean() > 1 - LEAST_SAVING:
        return None
    labels = arguments.get("labels")
    if labels is not None and (labels.cpu()[~call.real] != IGNORE_INDEX).any():
        return None  # as when the end token is the pad token, and the mask hides it
    call.head = Row(lay_out(real), real, arguments["attention_mask"].device)
    if labels is not None and is_causal(model):
        arguments["labels"] = labels.index_fill(1, labels.new_zeros(1), IGNORE_INDEX)
    for name in arguments.keys() & {"labels", "shift_labels"}:
        arguments[name] = call.head.gather(arguments[name])
    return call.head


def _base_forward(model: Any, forward: Any, call: Call, arguments: dict[str, Any]) -> Any:
    would_cache = _setting(model, arguments, "use_cache")
    output = forward(
        **arguments | {_FOR_LAYERS: call} | ({"use_cache": False} if would_cache else {})
    )
    fields = dict(output)
    if call.row:  # what was recorded inside the layers, such as hidden states, is in tuples
        if output[0].shape[:2] == (1, call.row.size):
            raise RuntimeError("unpad needs the model to run the last layer in its list")
        fields |= {name: call.row.spread(x) for name, x in fields.items() if type(x) is tuple}
    if call.head:
        fields["last_hidden_state"] = call.head.gather(output.last_hidden_state)
    if would_cache and getattr(model.config, "is_decoder", True):
        fields |= dict.fromkeys(output.__dataclass_fields__.keys() & CACHES, _NoCache())
    return type(output)(**fields)


class _NoCache:
    def __getattr__(self, _: Any) -> NoReturn:
        raise AttributeError("unpad makes no cache unless the call passes use_cache=True")

    __getitem__ = __getattr__


def _before_layer(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return _gathered(kwargs[_FOR_LAYERS], args, kwargs) if _FOR_LAYERS in kwargs else None


def _after_layer(layer: nn.Module, _: Any, kwargs: dict[str, Any], output: Any) -> Any:
    return _spread(kwargs[_FOR_LAYERS], layer, output) if _FOR_LAYERS in kwargs else None


@_uncompiled
def _gathered(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a layer's arguments for the row."""
    if not call.unpads:
        return None
    hidden, *others = values = [*args, *kwargs.values()]
    mask = next((each for each in values if isinstance(each, LateMask)), None)
    if mask is None:
        raise ValueError("one of its layers is not attention under a mask that transformers made")
    if (row := call.row or row_for(call, mask, hidden, others)) is None:
        call.unpads = False
        return None
    call.row, attention = row, row.attention(mask)
    # Later layers get the row from the one before, and it may be as long as the batch is wide.
    is_row = hidden.shape[:2] == (1, row.size)
    is_padded = not is_row and row.shape in (hidden.shape[:2], hidden.shape[1:3])
    values = [row.gather(hidden) if is_padded else hidden]
    values += [attention if each is mask else row.gather(each) for each in others]
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


@_uncompiled
def _spread(call: Call, layer: nn.Module, output: Any) -> Any:
    return call.row.spread(output) if call.row and layer in call.last_layer else None
