"""`unpad`: a transformers model whose layers run on the distinct real tokens of a padded batch.

`calls.py` decides whether a call can do so, `hooks.py` lets the model embed and then hands its
layers the one row of `rows.py`, and `check.py` refuses a model whose results would change.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import nn
from transformers import Trainer

from omniloader.attention._running import is_causal, models_in
from omniloader.integrations._attention import require_recent_transformers
from omniloader.integrations._unpad import check, hooks

_Model = TypeVar("_Model")


def unpad(model: _Model, *, share_prefixes: bool | None = None) -> _Model:
    """Make a model compute no padding, and a prefix that rows share only once.

    The model takes the same padded batches, and gives the same outputs, loss and gradients, to
    rounding. Outputs at padded places are unspecified but finite, so your own heads and metrics
    must use the mask. A call that cannot be done exactly runs padded, with one warning.

    Args:
        model: A transformers model, or a module that holds one, such as a `SentenceTransformer`.
            Given a trainer, it changes the model, the reference model and the reward models.
        share_prefixes: By default, a causal model shares prefixes unless dropout is active. `True`
            shares under dropout too, and `False` never shares.

    Returns:
        The same object, changed in place. A checkpoint has no trace of the change.

    Raises:
        ValueError: The model's results would change. It is left as it was.
    """
    if not isinstance(share_prefixes, bool | None):
        raise TypeError(f"share_prefixes must be True, False or None, got {share_prefixes!r}")
    require_recent_transformers()
    with ExitStack() as undo:
        for module in _modules(model):
            found = [each for each in models_in(module) if each[0].main_input_name == "input_ids"]
            if not found:
                raise ValueError(
                    f"unpad found no transformers model of text in {type(module).__name__}; use "
                    "Loader with a Budget to batch its samples by length"
                )
            for inner, can_run in found:
                with check.refusing(inner):
                    check.check_config(inner)
                    owner = hooks.add(inner, undo, check.check_outputs)
                if can_run and owner.check:
                    owner.check(owner, False)
                if can_run:
                    check.check_pipeline(module, owner)
                if share_prefixes is not None:
                    owner.share_prefixes = share_prefixes
                owner.reads_left_padding |= _hides_labels(model) and is_causal(inner)
        undo.pop_all()
    return model


def token_counts(model: Any) -> dict[str, int]:
    """Return how many tokens a model or trainer has had since `unpad`, generation aside.

    `padded` counts all places of the batches, `real` those that are not padding, and `computed`
    those that the layers ran on.
    """
    models = {each for module in _modules(model) for each, _ in models_in(module)}
    counts = [each._unpad.counts for each in models if "_unpad" in vars(each)]
    if not counts:
        raise ValueError(f"call unpad on this {type(model).__name__} before token_counts")
    total = sum(counts, Counter[str]())
    return {name: total[name] for name in ("padded", "real", "computed")}


def _modules(model: Any) -> list[nn.Module]:
    if isinstance(model, nn.Module):
        return [model]
    if not isinstance(model, Trainer):
        raise TypeError(f"expected a model or a Trainer, got {type(model).__name__}")
    if model.model_init is not None:
        raise ValueError("this trainer makes its model anew, so call unpad in its model_init")
    others = getattr(model, "ref_model", None), *getattr(model, "reward_funcs", ())
    return [each for each in (model.model, *others) if isinstance(each, nn.Module)]


def _hides_labels(trainer: Any) -> bool:
    """Say whether a trainer has a loss of its own, so that no call shows the labels."""
    return isinstance(trainer, Trainer) and bool(
        trainer.label_smoother or trainer.compute_loss_func
    )
