"""The Trainer's evaluation loop, over batches that differ in size and are out of order."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from omniloader._checks import Array
from omniloader._tensors import IGNORE_INDEX
from omniloader.integrations._feeds import SamplerFeed
from omniloader.integrations._trainer.loaders import Loader
from omniloader.integrations._trainer.losses import on_its_own, sums_its_loss
from omniloader.integrations._trainer.ranks import gather_rows
from omniloader.integrations._trainer.swapping import swapped
from omniloader.sampling.distributed import DistributedBatchSampler


class Evaluation:
    """One pass that scores each sample once, and gives predictions in dataset order.

    The Trainer iterates over this object in place of the loader. Its processes gather after every
    batch, so one that has run out of batches runs a spare one, whose results are left out.
    """

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer, self._loader, self.dataset = trainer, loader, loader.dataset
        self._prediction_step, self._compute_loss = trainer.prediction_step, trainer.compute_loss
        self._compute_metrics, self._gather = trainer.compute_metrics, trainer.accelerator.gather
        self._loss = self._targets = 0.0
        self._samples = 0
        self._lengths: list[int] = []  # of the samples in the batch at hand
        self._batch_targets: Tensor | int = 0
        self._has_batch: list[bool] = []  # for each process, at this step
        self._order: Array | None = None
        self._steps: int | None = None
        if isinstance(loader.feed, SamplerFeed):
            rank, batches = _planned(loader)
            self._processes, shares = _one_for_each(rank), gather_object([batches])
            self._order = _dataset_order([shares[i] for i in self._processes], len(self.dataset))
            self._batches, self._steps = loader.aside(batches), max(map(len, shares))
        else:
            given = loader.stream.arguments
            if loader.stream.endless or given["tail"] == "drop":
                raise ValueError(
                    "evaluation needs every sample once, so its StreamLoader can have neither a "
                    "Mix nor tail='drop'; give eval_dataset a dict with a loader for each source"
                )
            rank = loader.ranks.rank if given["presharded"] else loader.stream.state_dict()["rank"]
            self._processes, self._batches = _one_for_each(rank), loader.aside()

    def run(self, loop: Callable[["Evaluation"], Any], metric_key_prefix: str) -> Any:
        """Return the output of the Trainer's own `loop`, corrected."""
        trainer = self._trainer
        methods = {
            "prediction_step": self._step,
            "compute_loss": self._mean_loss,
            "compute_metrics": self._compute_metrics and self._metrics,
            "gather_function": lambda tensors: recursively_apply(self._gather_samples, tensors),
        }
        # The loop repeats each loss as often as the batch size says.
        with swapped(trainer.args, per_device_eval_batch_size=1), swapped(trainer, **methods):
            output = loop(self)
        totals = np.array(gather_object([(self._loss, self._targets, self._samples)]))
        loss, targets, samples = totals[self._processes].sum(0).tolist()
        if targets:
            is_sum = sums_its_loss(trainer.model)
            output.metrics[f"{metric_key_prefix}_loss"] = loss if is_sum else loss / targets
        return output._replace(
            predictions=self._in_order(output.predictions),
            label_ids=self._in_order(output.label_ids),
            num_samples=int(samples),
        )

    def __len__(self) -> int:
        return len(self._loader) if self._steps is None else self._steps

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._batches)
        spare: Any = None
        while True:
            own = next(batches, None)
            flag = torch.tensor([int(own is not None)], device=self._trainer.args.device)
            self._has_batch = self._gather(flag).bool().tolist()
            if not any(self._has_batch):
                return
            if spare is None and not all(self._has_batch):
                spare = next(filter(None, gather_object([own])))
            batch, self._lengths = own or deepcopy(spare)  # a step changes its batch
            yield batch

    def _step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, lengths = self._trainer, self._lengths
        is_pack, self._batch_targets = _is_pack(inputs, lengths), trainer.count_targets(inputs)
        with on_its_own(trainer):
            loss, *outputs = self._prediction_step(model, inputs, *args, **kwargs)
        if self._has_batch[trainer.args.process_index]:
            self._samples += len(lengths)
            if loss is not None and (targets := float(self._batch_targets)):
                self._loss += loss.item() * targets
                self._targets += targets
        if is_pack:
            room = [n + -n % self._loader.multiple_of for n in lengths]
            outputs = recursively_apply(_unpack, outputs, lengths, room)
            inputs["input_ids"] = _unpack(inputs["input_ids"], lengths, room)  # for the metrics
        is_wanted = loss is not None and "loss" in trainer.args.include_for_metrics
        return loss.expand(len(lengths)) if is_wanted else None, *outputs

    def _mean_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(items := kwargs.get("num_items_in_batch"), Tensor):
            # The Trainer's own count can include first tokens, which a model never predicts.
            own = max(float(self._batch_targets), 1)
            kwargs["num_items_in_batch"] = torch.full_like(items, own, dtype=torch.float32)
        return self._compute_loss(model, inputs, *args, **kwargs)

    def _gather_samples(self, own: Tensor) -> Tensor:
        parts = gather_rows(self._gather, torch.atleast_1d(own))
        return torch.cat([parts[i] for i in self._processes if self._has_batch[i]])

    def _metrics(self, gathered: EvalPrediction) -> Any:
        parts = (gathered.predictions, gathered.label_ids, gathered.inputs, gathered.losses)
        return self._compute_metrics(EvalPrediction(*map(self._in_order, parts)))

    def _in_order(self, arrays: Any) -> Any:
        order = self._order
        if order is None:
            return arrays

        def ordered(array: Array) -> Array:
            if len(array) != len(order):
                raise ValueError(
                    f"{len(order)} samples gave an output with {len(array)} rows, which cannot be "
                    "put in dataset order; leave that output out with ignore_keys, remove samples "
                    "that are None, or set prediction_loss_only=True"
                )
            return array[order]

        return recursively_apply(ordered, arrays, test_type=lambda x: isinstance(x, np.ndarray))


def _planned(loader: Loader) -> tuple[int, list[list[int]]]:
    """Return this process's rank, and its batches of epoch 0."""
    sampler = loader.given
    if not isinstance(sampler, DistributedBatchSampler):
        ranks = loader.ranks
        sampler = DistributedBatchSampler(sampler, ranks.num_replicas, ranks.rank, tail="uneven")
    epoch = sampler.runner.coming_epoch  # training may be reading the same stream
    sampler.set_epoch(0)
    batches = list(sampler.runner.coming_pass().batches())
    sampler.set_epoch(epoch)
    return sampler.rank, batches


def _one_for_each(rank: int) -> list[int]:
    """Return a process for each rank. Processes that share a model hold the same batches."""
    ranks = gather_object([rank])
    return [ranks.index(each) for each in sorted({*ranks})]


def _dataset_order(shares: list[list[list[int]]], size: int) -> Array:
    """Return the order that sorts what the Trainer gathers, step by step and rank by rank."""
    batches = chain.from_iterable(zip_longest(*shares, fillvalue=()))
    served = np.fromiter(chain.from_iterable(batches), np.int64)
    if not np.array_equal(np.sort(served), np.arange(size)):
        raise ValueError(
            "eval_batch_sampler must serve every sample once; build it over "
            "range(len(dataset)), without drop_last, tail='drop' or oversize='skip'"
        )
    return np.argsort(served)


def _is_pack(inputs: Any, lengths: list[int]) -> bool:
    tokens = inputs.get("input_ids")
    is_one_row = isinstance(tokens, Tensor) and len(tokens) == 1 and any(lengths)
    return is_one_row and (len(lengths) > 1 or "cu_seq_lens_q" in inputs)


def _unpack(row: Tensor, lengths: list[int], room: list[int]) -> Tensor:
    """Return a pack's samples as padded rows. Each takes `room` cells of the pack."""
    cells = row[0, : sum(room)].split(room)
    samples = [own[:length] for own, length in zip(cells, lengths, strict=True)]
    return pad_sequence(samples, batch_first=True, padding_value=IGNORE_INDEX)
