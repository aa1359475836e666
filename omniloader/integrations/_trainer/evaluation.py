"""The Trainer's evaluation loop, over batches that differ in size and are out of order."""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import denumpify_detensorize

from omniloader._run.ranks import gather_from_ranks
from omniloader.integrations._trainer.dataloader import TrainerLoader
from omniloader.integrations._trainer.losses import num_items, on_its_own, sums_its_loss
from omniloader.integrations._trainer.outputs import as_tuples, joined, split, unpacked
from omniloader.integrations._trainer.ranks import ranks_of
from omniloader.integrations._trainer.swapping import swapped


class _Result(NamedTuple):
    """What one rank's batch gave. `outputs` are the four parts of an `EvalPrediction`."""

    rank: int
    indices: list[Any]
    loss: float
    targets: float
    outputs: tuple[Any, ...]


class Evaluation:
    """One loop that scores each sample once, and gives predictions in dataset order.

    The Trainer iterates over this object in place of the loader, and is given no outputs to gather.
    A model's processes may wait for each other, so one that has run out of batches runs a spare
    one, whose results are left out.
    """

    def __init__(self, trainer: Any, served: TrainerLoader, keeps_outputs: bool) -> None:
        if served.loader.endless:
            raise ValueError(
                "evaluation needs every sample once, but a Mix has no end; give eval_dataset a "
                "dict with a loader for each source"
            )
        self._trainer, self._served, self.dataset = trainer, served, served.dataset
        self._prediction_step, self._compute_loss = trainer.prediction_step, trainer.compute_loss
        self._keeps_outputs, self._included = keeps_outputs, trainer.args.include_for_metrics
        self._feed, is_presharded = served.server.feed, served.server.settings.presharded
        self._rank = (ranks_of(trainer) if is_presharded else self._feed.world).rank
        self._gather = partial(gather_from_ranks, num_replicas=trainer.args.world_size)
        self._loss = self._targets = 0.0
        self._own: list[Any] = []  # the indices of the batch at hand
        self._is_spare = self._is_last = False
        self._indices: list[Any] = []
        self._outputs: list[tuple[Any, ...]] = []  # for each sample
        self._metrics: dict[str, Any] = {}

    def run(self, loop: Callable[["Evaluation"], Any], prefix: str) -> Any:
        """Return the output of the Trainer's own `loop`, with our results in it."""
        trainer = self._trainer
        with (
            swapped(trainer.args, include_for_metrics=[]),
            swapped(trainer, prediction_step=self._step, compute_loss=self._mean_loss),
        ):
            output = loop(self)
        predictions, labels, inputs, losses = self._in_order()
        is_due = trainer.compute_metrics and not trainer.args.batch_eval_metrics
        if is_due and predictions is not None and labels is not None:
            gathered = EvalPrediction(predictions, labels, inputs, losses)
            self._metrics = trainer.compute_metrics(gathered)
        metrics = denumpify_detensorize(self._metrics or {})
        if self._targets:
            metrics["loss"] = self._loss / (1 if sums_its_loss(trainer.model) else self._targets)
        metrics = {f"{prefix}_{key.removeprefix(f'{prefix}_')}": metrics[key] for key in metrics}
        return output._replace(
            predictions=predictions,
            label_ids=labels,
            metrics=metrics | output.metrics,
            num_samples=len(self._indices),
        )

    def __len__(self) -> int:
        return len(self._served)

    def __iter__(self) -> Iterator[Any]:
        self._feed.confirm(start := self._feed.first_place(0))
        items = (
            item
            for item in self._served.server.batches(start)
            if item.value is not None and all(name != "repeated" for _, name in item.events)
        )
        batches = ((item.indices, item.value) for item in items)
        spare: Any = None
        # Reading ahead shows which step is the last, and lets the loader's ranks meet first.
        coming = next(batches, None)
        while True:
            own, coming = coming, next(batches, None)
            now, later = zip(*self._gather((bool(own), bool(coming))), strict=True)
            if not any(now):
                return
            if spare is None and not all(now):
                spare = next(filter(None, self._gather(own)))
            self._is_spare, self._is_last = own is None, not any(later)
            self._own, batch = own or deepcopy(spare)  # a step changes its batch
            yield batch

    def _step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        trainer, batch = self._trainer, dict(inputs)
        targets = float(trainer.count_targets(inputs))
        with on_its_own(trainer):
            loss, logits, labels = self._prediction_step(model, inputs, *args, **kwargs)
        given = losses = None
        if logits is not None and "inputs" in self._included:
            given = batch[getattr(trainer.model, "main_input_name", "input_ids")]
        if logits is not None and "loss" in self._included:
            losses = loss
        logits, labels, given = unpacked((logits, labels, given), batch, len(self._own))
        if logits is not None and trainer.preprocess_logits_for_metrics:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        outputs = recursively_apply(Tensor.cpu, (as_tuples(logits), labels, given, losses))
        loss, targets = (loss.item(), targets) if loss is not None and targets else (0.0, 0.0)
        own = _Result(self._rank, self._own, loss, targets, outputs)
        # Processes that share a model have the same rank, and the same results.
        gathered = self._gather(None if self._is_spare else own)
        results = {each.rank: each for each in gathered if each}
        self._add([*results.values()], inputs)
        return None, None, None

    def _add(self, results: list[_Result], inputs: Any) -> None:
        trainer = self._trainer
        self._loss += sum(each.loss * each.targets for each in results)
        self._targets += sum(each.targets for each in results)
        self._indices += [index for each in results for index in each.indices]
        if all(part is None for part in results[0].outputs):
            return
        samples = [one for each in results for one in split(each.outputs, len(each.indices))]
        if self._keeps_outputs:
            self._outputs += samples
        if trainer.args.batch_eval_metrics and trainer.compute_metrics:
            logits, labels, _, losses = send_to_device(joined(samples), trainer.args.device)
            if labels is not None:
                inputs = inputs if "inputs" in self._included else None
                gathered = EvalPrediction(logits, labels, inputs, losses)
                self._metrics = trainer.compute_metrics(gathered, compute_result=self._is_last)

    def _mean_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("num_items_in_batch") is not None:
            kwargs["num_items_in_batch"] = num_items(self._trainer, inputs)
        return self._compute_loss(model, inputs, *args, **kwargs)

    def _in_order(self) -> list[Any]:
        """Return the four parts of an `EvalPrediction`. A stream's stay in the order served."""
        outputs, indices = self._outputs, self._indices
        if self._feed.size is not None:
            order = sorted(range(len(indices)), key=indices.__getitem__)
            if [indices[at] for at in order] != [*range(self._feed.size)]:
                fault = (
                    f"evaluation served {len(indices)} samples, and not every sample once; remove "
                    "samples that are None, and use no drop_last, oversize='skip' or 'split', and "
                    "no sampler that leaves some out"
                )
                if outputs:
                    raise ValueError(f"predictions cannot be put in dataset order: {fault}")
                warnings.warn(fault, stacklevel=2)
            outputs = outputs and [outputs[at] for at in order]
        parts = [list(part) if part[0] is not None else None for part in zip(*outputs, strict=True)]
        join = joined if self._trainer.args.eval_do_concat_batches else list
        return [part and nested_numpify(join(part)) for part in parts] or [None] * 4
