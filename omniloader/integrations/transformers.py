"""omniloader's batch samplers in the transformers `Trainer`.

Only public methods are overridden. Evaluation also swaps one undocumented attribute,
`gather_function`, because the Trainer's own needs equal batch sizes on all ranks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction, Trainer, TrainingArguments
from typing_extensions import override

from omniloader._checks import Array
from omniloader._core.plan import chained
from omniloader.collate._columns import IGNORE_INDEX
from omniloader.integrations._loader import sharded, with_batch_sampler
from omniloader.sampling.distributed import DistributedBatchSampler
from omniloader.sampling.planned import PlannedBatchSampler

__all__ = ["BatchSamplerTrainer"]


class BatchSamplerTrainer(Trainer):
    """A `Trainer` whose batches come from omniloader's samplers, sharded once and resumed exactly.

    For a subclass of `Trainer`, inherit from both, this one first.

    Args:
        *args: As for `Trainer`.
        train_batch_sampler: A batch sampler over `train_dataset`, in place of
            `per_device_train_batch_size`. One that is a `DistributedBatchSampler` already is used
            as it is. `None` leaves training to the Trainer's own batches.
        eval_batch_sampler: A function from an evaluation or test dataset to its batch sampler.
            Predictions still come in dataset order. `None` leaves them to the Trainer's own.
        **kwargs: As for `Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        train_batch_sampler: PlannedBatchSampler | None = None,
        eval_batch_sampler: Callable[[Any], PlannedBatchSampler] | None = None,
        **kwargs: Any,
    ) -> None:
        if eval_batch_sampler is not None and not callable(eval_batch_sampler):
            raise TypeError(
                "eval_batch_sampler must be a function from a dataset to its batch sampler, "
                f"got {eval_batch_sampler!r}"
            )
        super().__init__(*args, **kwargs)
        self._train_batches, self._eval_batches = train_batch_sampler, eval_batch_sampler
        self._eval_lengths: Iterator[list[int]] | None = None  # of each batch, while evaluating

    @override
    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if self._train_batches is None:
            return loader
        return _Loader(loader, self._train_batches, self.args)

    @override
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip = num_batches
        return dataloader

    @override
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = super().get_eval_dataloader(eval_dataset)
        own: Any = self.eval_dataset
        if isinstance(eval_dataset, str):
            return self._for_evaluation(loader, own[eval_dataset])
        return self._for_evaluation(loader, own if eval_dataset is None else eval_dataset)

    @override
    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._for_evaluation(super().get_test_dataloader(test_dataset), test_dataset)

    def _for_evaluation(self, loader: Any, dataset: Any) -> Any:
        if self._eval_batches is None:
            return loader
        if self.args.batch_eval_metrics or not self.args.eval_do_concat_batches:
            raise ValueError(
                "eval_batch_sampler reorders whole arrays; "
                "leave batch_eval_metrics and eval_do_concat_batches at their defaults"
            )
        return _Loader(loader, self._eval_batches(dataset), self.args)

    @override
    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loop: Any = super().evaluation_loop
        if not isinstance(dataloader, _Loader):
            return loop(dataloader, *args, **kwargs)
        dataloader.set_epoch(0)
        sampler = dataloader.batch_sampler
        order = _dataset_order(sampler)

        def in_order(arrays: Any) -> Any:
            return recursively_apply(
                lambda array: array[order], arrays, test_type=lambda x: isinstance(x, np.ndarray)
            )

        def compute_in_order(gathered: EvalPrediction) -> Any:
            parts = (gathered.predictions, gathered.label_ids, gathered.inputs, gathered.losses)
            return compute_metrics(EvalPrediction(*map(in_order, parts)))

        compute_metrics: Any = self.compute_metrics
        batch_size = self.args.per_device_eval_batch_size
        batches = sampler.runner.this_pass().batches()
        self._eval_lengths = (sampler.lengths[batch].tolist() for batch in batches)
        self.gather_function = _gather_unequal
        self.compute_metrics = compute_metrics and compute_in_order
        self.args.per_device_eval_batch_size = 1  # the loop repeats each loss so many times
        try:
            output = loop(dataloader, *args, **kwargs)
        finally:
            self._eval_lengths, self.compute_metrics = None, compute_metrics
            self.gather_function = self.accelerator.gather_for_metrics
            self.args.per_device_eval_batch_size = batch_size
        return output._replace(
            predictions=in_order(output.predictions), label_ids=in_order(output.label_ids)
        )

    @override
    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if self._eval_lengths is None:
            return loss, *outputs
        lengths = next(self._eval_lengths)
        if "cu_seq_lens_q" in inputs:
            outputs = recursively_apply(_unpack, outputs, lengths)
        # One loss for each sample, so that a small batch weighs no more than its share.
        return None if loss is None else loss.expand(len(lengths)), *outputs


class _Loader:
    """The Trainer's own loader with our batches, able to start anywhere in an epoch."""

    def __init__(self, prepared: Any, batch_sampler: Any, args: TrainingArguments) -> None:
        self.dataset = prepared.dataset
        self.batch_sampler = sharded(batch_sampler, args.world_size, args.process_index)
        if len(self.batch_sampler.lengths) != len(self.dataset):
            raise ValueError(
                f"the batch sampler has {len(self.batch_sampler.lengths)} lengths, "
                f"but the dataset has {len(self.dataset)} samples"
            )
        self.set_epoch = self.batch_sampler.set_epoch
        self.skip = 0
        self._loader = with_batch_sampler(prepared, self.batch_sampler)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        # The Trainer saves no sampler state: it works the place out from its step count.
        if self.skip:
            self.batch_sampler.runner.seek(self.batch_sampler.epoch, self.skip)
        self.skip = 0
        return iter(self._loader)


def _dataset_order(sampler: DistributedBatchSampler) -> Array:
    """Return the order that sorts what the Trainer gathers, step by step and rank by rank."""
    plan = chained([each.plan for each in sampler.runner.this_pass().course.stretches()])
    served = plan.joined().indices
    if not np.array_equal(np.sort(served), np.arange(len(sampler.lengths))):
        raise ValueError(
            "eval_batch_sampler must serve every sample once; build it over "
            "range(len(dataset)), without drop_last, tail='drop' or oversize='skip'"
        )
    if sampler.grid_size != sampler.num_replicas or len(plan) % sampler.grid_size:
        raise ValueError(
            "the Trainer gathers predictions after every batch; "
            "leave grid_size and tail of eval_batch_sampler at their defaults"
        )
    return np.argsort(served)


def _gather_unequal(tensors: Any) -> Any:
    """Gather batches whose sizes differ between ranks."""
    return recursively_apply(lambda own: torch.cat(gather_object([own.cpu().clone()])), tensors)


def _unpack(row: Tensor, lengths: list[int]) -> Tensor:
    samples = list(row[0, : sum(lengths)].split(lengths))
    return pad_sequence(samples, batch_first=True, padding_value=IGNORE_INDEX)
