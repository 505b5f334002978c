"""transformers' Trainer, with our batches, loss and saved files."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from slotwise.models.model import Model
from slotwise.train.batching import Batcher, LengthGroups
from slotwise.train.muon import Muon
from slotwise.train.objectives import Batch
from slotwise.train.records import Example
from slotwise.train.settings import TrainSettings


class ObjectiveTrainer(Trainer):
    def __init__(
        self,
        model: Model,
        batcher: Batcher,
        args: TrainSettings,
        training: Sequence[Example],
        validation: Sequence[Example],
    ) -> None:
        super().__init__(
            model.network, args, data_collator=list, train_dataset=training, eval_dataset=validation or None
        )
        self.tuned, self.batcher, self.objective = model, batcher, batcher.objective
        self.model_accepts_loss_kwargs = True  # the loss is already a share of the whole step's
        if args.use_muon:
            adam = {
                "lr": args.learning_rate,
                "betas": (args.adam_beta1, args.adam_beta2),
                "eps": args.adam_epsilon,
            }
            self.optimizer = Muon(model.network, args.weight_decay, **adam)
        if validation:
            counts = [self.objective.counts(batcher([example], epoch=0)) for example in validation]
            self.validation_counts = torch.stack(counts).sum(0).to(args.device)

        # A grown vocabulary is rebuilt on loading, and a saved config is always in a stock class's terms.
        option = "save_embedding_layers" if isinstance(model.network, PeftModel) else "save_original_format"
        model.network.save_pretrained = partial(model.network.save_pretrained, **{option: False})

    def _get_train_sampler(self, train_dataset: Sequence[Example] | None = None) -> Any:
        args = self.args
        if args.train_sampling_strategy != "group_by_length":
            return super()._get_train_sampler(train_dataset)
        rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        seed = args.seed if args.data_seed is None else args.data_seed
        return LengthGroups(
            [self.batcher.length(example) for example in self.train_dataset], rows_per_step, seed
        )

    def _get_eval_sampler(self, eval_dataset: Sequence[Example]) -> list[int]:
        return sorted(range(len(eval_dataset)), key=lambda index: -self.batcher.length(eval_dataset[index]))

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, Tensor]:
        """Noise one optimiser step's batches, and count the loss's denominators over all processes."""
        epoch = int(self.state.epoch or 0)
        batches = [
            self.batcher(examples, epoch)
            for _, examples in zip(range(num_batches), epoch_iterator, strict=False)
        ]
        counts = torch.stack([self.objective.counts(batch) for batch in batches]).sum(0)
        return [batch._asdict() for batch in batches], self.accelerator.reduce(counts.to(device), "sum")

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Tensor, **_: Any
    ) -> Tensor:
        share = self.objective.loss(self.tuned, Batch(**inputs), num_items_in_batch, wrapped=model)
        return share * self.args.world_size  # gradients are averaged over processes

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, examples: list[Example], *_: Any, **__: Any
    ) -> tuple[Tensor, None, None]:
        """Validation has fixed noise and is normalised as one batch. The caller averages over rows."""
        batch = Batch(**self._prepare_inputs(self.batcher(examples, epoch=0)._asdict()))
        share = self.objective.loss(self.tuned, batch, self.validation_counts, wrapped=model)
        return share * len(self.eval_dataset) / len(examples), None, None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle, and it holds the hub token
            if not isinstance(self.model, PeftModel):
                self.tuned.renderer.tokenizer.save_pretrained(folder)
            self.tuned.card.save(folder)
