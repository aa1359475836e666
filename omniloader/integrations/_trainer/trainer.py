"""The `Trainer` whose batches come from omniloader."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers import DataCollatorWithPadding, Trainer, default_data_collator
from transformers.trainer_utils import get_last_checkpoint
from typing_extensions import override

from omniloader._core.policies import Policy
from omniloader._run.loader import BaseLoader
from omniloader.integrations._trainer import sentences, trl
from omniloader.integrations._trainer.building import Batches, our_loader, own_loader
from omniloader.integrations._trainer.checks import Checks, warn_of_arguments
from omniloader.integrations._trainer.dataloader import TrainerLoader
from omniloader.integrations._trainer.evaluation import Evaluation
from omniloader.integrations._trainer.inputs import base_of, decoder_inputs
from omniloader.integrations._trainer.losses import count_targets
from omniloader.integrations._trainer.ranks import undo_evaluation_setup
from omniloader.integrations._trainer.swapping import member, swapped
from omniloader.integrations._trainer.training import TrainerRun
from omniloader.sampling import PlannedBatchSampler


class BatchSamplerTrainer(Trainer):
    """A `Trainer` whose batches come from omniloader, and that resumes on any number of ranks.

    A `Loader` can be passed wherever the Trainer takes a dataset. To use it with a subclass of
    `Trainer`, such as TRL's `SFTTrainer`, inherit from both, with this one first. The three
    arguments below are also attributes, and can be set until training or evaluation starts.

    Args:
        *args: As for `Trainer`.
        train_batch_sampler: A policy such as `Budget(4096)`, which cuts the Trainer's steps into
            micro-batches. Or a batch sampler, or a function from the training set to a `Loader` or
            a batch sampler; those replace `per_device_train_batch_size`. With `None`, the Trainer
            makes its own batches.
        eval_batch_sampler: A policy or such a function, for any evaluation or test set. By
            default it is the training policy, if there is one. TRL evaluates on its own batches.
        check_packing: Before the first batch, check that packing or padding does not change the
            model's results.
        **kwargs: As for `Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        train_batch_sampler: Policy | PlannedBatchSampler | Callable[[Any], Batches] | None = None,
        eval_batch_sampler: Policy | Callable[[Any], Batches] | None = None,
        check_packing: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_for_any_dataset(eval_batch_sampler)
        if train_batch_sampler is not None or eval_batch_sampler is not None:
            trl.check_trainer(self)  # before it loads a model
        for name in ("_prepare_inputs", "evaluation_loop", "get_batch_samples", "prediction_step"):
            member(Trainer, name)
        self.train_batch_sampler, self.eval_batch_sampler = train_batch_sampler, eval_batch_sampler
        self.check_packing, self._checks, self._replan = check_packing, Checks(self), False
        super().__init__(*args, **kwargs)
        made = self.data_collator
        is_given = any(each is made for each in (*args, *kwargs.values()))
        is_stock = made is default_data_collator or isinstance(made, DataCollatorWithPadding)
        self._fallback_collator = made if is_stock and not is_given else None

    def count_targets(self, inputs: Mapping[str, Any]) -> Tensor | int:
        """Return the weight of a batch's loss in an optimizer step, and in `eval_loss`.

        It is the number of integer labels that the model predicts, or else the number of samples.
        Override it if your loss is a mean over something else. If it is a sum, return 1.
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
            replan: Resume with a batch sampler whose size, budget or policy is not the saved one.
                A policy or a `Loader` may always differ.
            **kwargs: As for `Trainer.train`.
        """
        train = partial(super().train, resume_from_checkpoint, *args, **kwargs)
        batches: Any = self.train_batch_sampler
        if batches is None:
            batches = sentences.from_its_hook(self, self.train_dataset, training=True)
        is_ours = batches is not None or isinstance(self.train_dataset, BaseLoader)
        if replan and not (is_ours and resume_from_checkpoint):
            raise ValueError("replan=True needs resume_from_checkpoint and a train_batch_sampler")
        undo_evaluation_setup(self)
        if not is_ours:
            with sentences.over_several_datasets(self):
                return train()
        warn_of_arguments(self.args)
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        with (
            TrainerRun(self, checkpoint),
            swapped(self, _replan=replan, train_batch_sampler=batches),
            sentences.gathering(self),
        ):
            return train()

    @override
    def get_train_dataloader(self) -> Any:
        def own(dataset: Any) -> Any:
            with swapped(self, train_dataset=dataset):
                return super(BatchSamplerTrainer, self).get_train_dataloader()

        dataset, batches = self.train_dataset, self.train_batch_sampler
        if dataset is None or (batches is None and not isinstance(dataset, BaseLoader)):
            return own_loader(self, own, dataset)
        return our_loader(self, dataset, batches, training=True)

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

        if not isinstance(dataloader, TrainerLoader):
            return loop(dataloader)
        keeps_outputs = description == "Prediction" or not self.args.batch_eval_metrics
        with sentences.gathering(self):
            return Evaluation(self, dataloader, keeps_outputs).run(loop, metric_key_prefix)

    @override
    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._checks.run()
        return super().get_batch_samples(*args, **kwargs)

    @override
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        self._checks.run()
        return super().prediction_step(*args, **kwargs)

    @override
    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs, model = super()._prepare_inputs(inputs), base_of(self.model)
        # These losses take the labels away, so the model cannot make its decoder's input of them.
        has_own_loss = self.label_smoother is not None or self.compute_loss_func is not None
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if has_own_loss and is_seq2seq and "decoder_input_ids" not in inputs:
            labels = inputs.get("labels")
            if isinstance(labels, Tensor) and labels.ndim == 2 and model.can_generate():
                inputs["decoder_input_ids"] = decoder_inputs(model, labels)
        return inputs

    def _for_evaluation(self, own: Callable[[Any], Any], dataset: Any) -> Any:
        batches: Any = self.eval_batch_sampler
        _check_for_any_dataset(batches)
        if isinstance(dataset, BaseLoader):
            return our_loader(self, dataset, None, training=False)
        if trl.is_its_trainer(self):
            if batches is not None:
                reason = "TRL's metrics are means over its own batches, so it evaluates on those"
                warnings.warn(f"eval_batch_sampler has no effect: {reason}", stacklevel=2)
            return own_loader(self, own, dataset)
        if batches is None and isinstance(self.train_batch_sampler, Policy):
            batches = self.train_batch_sampler  # the Trainer's own batches would have other labels
        if batches is None:
            batches = sentences.from_its_hook(self, dataset, training=False)
        if batches is None or dataset is None:
            return own_loader(self, own, dataset)
        return our_loader(self, dataset, batches, training=False)


def _check_for_any_dataset(batches: Any) -> None:
    if not (batches is None or callable(batches) or isinstance(batches, Policy)):
        raise TypeError(
            "eval_batch_sampler must be a function from a dataset to its batches, or a policy, "
            f"got {batches!r}"
        )
