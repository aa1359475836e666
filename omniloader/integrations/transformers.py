"""omniloader's batch samplers and streams in the transformers `Trainer` and in TRL's trainers."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias

from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint
from typing_extensions import override

from omniloader.integrations._trainer import trl
from omniloader.integrations._trainer.building import Builder
from omniloader.integrations._trainer.evaluation import Evaluation
from omniloader.integrations._trainer.loaders import Loader
from omniloader.integrations._trainer.losses import count_targets
from omniloader.integrations._trainer.packing import check_packing
from omniloader.integrations._trainer.ranks import undo_evaluation_setup
from omniloader.integrations._trainer.swapping import swapped
from omniloader.integrations._trainer.training import Training
from omniloader.sampling.planned import PlannedBatchSampler
from omniloader.streaming import StreamLoader

__all__ = ["BatchSamplerTrainer", "check_packing"]

BatchesOf: TypeAlias = Callable[[Any], PlannedBatchSampler | StreamLoader]


class BatchSamplerTrainer(Trainer):
    """A `Trainer` whose batches come from omniloader, and that resumes on any number of ranks.

    To use it with a subclass of `Trainer`, such as TRL's `SFTTrainer`, inherit from both, with
    this one first. A `StreamLoader` can be passed wherever the Trainer takes a dataset. The three
    arguments below are also attributes, and can be set until training or evaluation starts.

    Args:
        *args: As for `Trainer`.
        train_batch_sampler: A function that takes the training set and returns its batch sampler
            or a `StreamLoader`, or else the batch sampler itself. It replaces
            `per_device_train_batch_size`. With `None`, the Trainer makes its own batches.
        eval_batch_sampler: Such a function for any evaluation or test set.
        check_packing: Run `check_packing` once before the first packed batch.
        **kwargs: As for `Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        train_batch_sampler: PlannedBatchSampler | BatchesOf | None = None,
        eval_batch_sampler: BatchesOf | None = None,
        check_packing: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_function(eval_batch_sampler)
        if train_batch_sampler is not None or eval_batch_sampler is not None:
            trl.check_trainer(type(self))  # before it loads a model
        self.train_batch_sampler, self.eval_batch_sampler = train_batch_sampler, eval_batch_sampler
        self.check_packing = check_packing
        self._training: Training | None = None
        super().__init__(*args, **kwargs)

    def count_targets(self, inputs: Mapping[str, Any]) -> Tensor | int:
        """Return the weight of a batch's loss in an optimizer step, and in `eval_loss`.

        It is the number of integer labels that the model predicts, or else the number of samples.
        Override it if your loss is a mean over something else.
        """
        return count_targets(self.model, inputs)

    @override
    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, replan: bool = False, **kwargs: Any
    ) -> Any:
        """Train as `Trainer.train` does.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or `True` for the latest one.
            *args: As for `Trainer.train`.
            replan: Resume with another batch size, budget or policy than the saved one. The rest
                of the epoch is batched in the new way.
            **kwargs: As for `Trainer.train`.
        """
        train = partial(super().train, resume_from_checkpoint, *args, **kwargs)
        is_ours = self.train_batch_sampler is not None or _is_stream(self.train_dataset)
        if replan and not (is_ours and resume_from_checkpoint):
            raise ValueError("replan=True needs resume_from_checkpoint and a train_batch_sampler")
        undo_evaluation_setup(self)
        if not is_ours:
            return train()
        trl.check_trainer(type(self))
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        with Training(self, checkpoint, replan) as training, swapped(self, _training=training):
            return train()

    @override
    def get_train_dataloader(self) -> Any:
        def own(dataset: Any) -> Any:
            with swapped(self, train_dataset=dataset):
                return super(BatchSamplerTrainer, self).get_train_dataloader()

        loader = self._builder.loader(own, self.train_dataset, self.train_batch_sampler)
        if self._training and self._training.loader is None and isinstance(loader, Loader):
            self._training.loader = loader
        return loader

    @override
    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._builder.check_packing_once()
        return super().get_batch_samples(*args, **kwargs)

    @override
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        name = eval_dataset if isinstance(eval_dataset, str) else None

        def own(dataset: Any) -> Any:
            with swapped(self, eval_dataset=dataset if name is None else {name: dataset}):
                return super(BatchSamplerTrainer, self).get_eval_dataloader(name)

        saved: Any = self.eval_dataset
        if name is not None or eval_dataset is None:
            eval_dataset = saved if name is None else saved[name]
        return self._for_evaluation(own, eval_dataset)

    @override
    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._for_evaluation(super().get_test_dataloader, test_dataset)

    @override
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        def loop(batches: Any) -> Any:
            arguments = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
            return super(BatchSamplerTrainer, self).evaluation_loop(batches, *arguments)

        if not isinstance(dataloader, Loader):
            return loop(dataloader)
        return Evaluation(self, dataloader).run(loop, metric_key_prefix)

    @override
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        self._builder.check_packing_once()
        return super().prediction_step(*args, **kwargs)

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self)

    def _for_evaluation(self, own: Callable[[Any], Any], dataset: Any) -> Any:
        _check_function(self.eval_batch_sampler)
        if self.eval_batch_sampler is None and not _is_stream(dataset):
            return self._builder.loader(own, dataset, None)
        if self.args.batch_eval_metrics or not self.args.eval_do_concat_batches:
            raise ValueError(
                "omniloader's evaluation reorders whole arrays; "
                "leave batch_eval_metrics and eval_do_concat_batches at their defaults"
            )
        # With persistent workers, the Trainer would hand back the loader of an earlier dataset.
        with swapped(self.args, dataloader_persistent_workers=False):
            batches = None if _is_stream(dataset) else self.eval_batch_sampler
            return self._builder.loader(own, dataset, batches)


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, StreamLoader)


def _check_function(eval_batch_sampler: Any) -> None:
    if eval_batch_sampler is not None and not callable(eval_batch_sampler):
        raise TypeError(
            "eval_batch_sampler must be a function from a dataset to its batch sampler, "
            f"got {eval_batch_sampler!r}"
        )
