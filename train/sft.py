"""`accelerate launch train/sft.py` or `slotwise sft`: tune a model on records with its family's objective."""

import atexit
import dataclasses
import sys
from pathlib import Path
from typing import Any

from transformers import set_seed
from trl import get_peft_config, get_quantization_config

from slotwise.errors import InputError, choose, run_command
from slotwise.files import write_json
from slotwise.models.adapters import new_adapter
from slotwise.models.families import FAMILIES
from slotwise.models.loading import Checkpoint
from slotwise.models.model import Model
from slotwise.settings import as_mapping, library_versions, names_of, parse
from slotwise.train.batching import Batcher
from slotwise.train.doubt import Doubt
from slotwise.train.objectives import OBJECTIVES, Objective
from slotwise.train.records import Example, Record, hold_out, load_records, tokenize
from slotwise.train.scratch import new_checkpoint
from slotwise.train.settings import DataSettings, ModelSettings, TrainSettings
from slotwise.train.trainer import ObjectiveTrainer


def read_settings(argv: list[str]) -> list[Any]:
    return parse("sft", [DataSettings, ModelSettings, TrainSettings], argv)


def main(argv: list[str]) -> None:
    data, source, args = read_settings(argv)
    resume_from = _resume_point(args)
    trainer = prepare(data, source, args)
    args.distributed_state.wait_for_everyone()  # each has seen the folder as it was
    if args.should_save:
        # `to_dict` hides the hub token.
        resolved = dataclasses.asdict(data) | dataclasses.asdict(source) | args.to_dict()
        record = {"settings": resolved, "versions": library_versions()}
        write_json(Path(args.output_dir, "settings.json"), record)
    trainer.train(resume_from)
    if trainer.eval_dataset and args.eval_strategy == "no":
        trainer.evaluate()
    trainer.save_state()
    trainer.save_model()
    trainer.accelerator.print(f"Saved the {'adapter' if source.use_peft else 'model'} to {args.output_dir}")
    if args.world_size > 1:
        args.distributed_state.wait_for_everyone()
        # Not now: the trainer would hold the last reference, and freeing it there can deadlock on the GIL.
        atexit.register(args.distributed_state.destroy_process_group)


def prepare(data: DataSettings, source: ModelSettings, args: TrainSettings) -> ObjectiveTrainer:
    """Check the records against the model first, and load its weights last."""
    set_seed(args.seed)
    training, validation = _split_records(data, args)
    checkpoint = _open_checkpoint(source, args, training)
    if checkpoint.text is None:
        raise InputError(f"{source.model_name_or_path} has no tokenizer files, which training on text needs")

    examples = tokenize(training, checkpoint.text)
    width = data.width or max(len(example.target) for example in examples) + 1
    objective, doubt = _objective(checkpoint, args), _doubt(checkpoint, args)
    batcher = Batcher(objective, checkpoint.eos_ids[0], width, args.seed, doubt)
    examples = _fitting(examples, batcher, checkpoint.context, "training", args)
    held_out = _fitting(
        tokenize(validation, checkpoint.text), batcher, checkpoint.context, "validation", args
    )

    model = _load_for_training(checkpoint, source, args)
    tasks = {record.task for record in training}
    model.card = dataclasses.replace(
        model.card,
        unit=training[0].unit,
        width=width,
        task=tasks.pop() if len(tasks) == 1 else None,
        trained_problems=sorted(
            {*model.card.trained_problems, *(example.problem_id for example in examples)}
        ),
    )
    return ObjectiveTrainer(model, batcher, args, examples, held_out)


def _resume_point(args: TrainSettings) -> str | None:
    """The checkpoint to go on from. `true` means the last whole one, or the start if there is none."""
    folder, asked = Path(args.output_dir), str(args.resume_from_checkpoint).lower()
    if asked in ("none", "false", "no"):
        if any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "checkpoint-*")):
            raise InputError(
                f"{folder} already holds a model or checkpoints; choose another output_dir, "
                "or go on with --resume_from_checkpoint true"
            )
        return None
    if asked != "true":
        return args.resume_from_checkpoint
    whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json")]  # written last
    if not whole and any(folder.glob("*.safetensors")):
        raise InputError(
            f"{folder} holds a finished model and no checkpoint to resume; choose another output_dir"
        )
    return str(max(whole, key=lambda path: int(path.name.rpartition("-")[2]))) if whole else None


def _split_records(data: DataSettings, args: TrainSettings) -> tuple[list[Record], list[Record]]:
    records = load_records(data.dataset_name, data.dataset_config, data.dataset_train_split)
    if data.eval_dataset_name:
        validation = load_records(data.eval_dataset_name, data.dataset_config, data.dataset_test_split)
        return records, validation
    if args.eval_strategy != "no" or args.eval_on_start:
        return hold_out(records, data.eval_fraction)
    return records, []


def _open_checkpoint(source: ModelSettings, args: TrainSettings, records: list[Record]) -> Checkpoint:
    shape = as_mapping("model_init_kwargs", args.model_init_kwargs)
    if source.from_scratch:
        return new_checkpoint(choose("family", str(source.family), FAMILIES), records, shape, args.max_length)
    if shape:
        raise InputError("model_init_kwargs shapes a new model, so it needs from_scratch")
    return Checkpoint.open(source.model_name_or_path, source.model_revision, source.family, args.max_length)


def _objective(checkpoint: Checkpoint, args: TrainSettings) -> Objective:
    family = FAMILIES[checkpoint.card.family]
    objective = OBJECTIVES[family.objective]
    options = {name: value for name in ("cart_p", "slot_sizes") if (value := getattr(args, name))}
    if foreign := options.keys() - names_of(objective):
        raise InputError(f"{min(foreign)} is not a setting of the {family.name} objective")
    return objective(checkpoint.mask_id, **options)


def _doubt(checkpoint: Checkpoint, args: TrainSettings) -> Doubt | None:
    if not args.doubt:
        return None
    if not FAMILIES[checkpoint.card.family].diffusion:
        raise InputError("doubt is a setting of the diffusion families")
    return Doubt(args.doubt, args.doubt_smoothing, checkpoint.mask_id, checkpoint.card.attention == "slots")


def _fitting(
    examples: list[Example], batcher: Batcher, context: int, kind: str, args: TrainSettings
) -> list[Example]:
    """The examples that fit whole. A cut one would teach a wrong prompt or a target without its end."""
    narrow = [example for example in examples if len(example.target) < batcher.width]
    kept = [example for example in narrow if batcher.length(example) <= context]
    summary = (
        f"{len(kept):,} {kind} records; left out {len(examples) - len(narrow):,} wider than width "
        f"{batcher.width} and {len(narrow) - len(kept):,} longer than max_length {context}"
    )
    if examples and not kept:
        raise InputError(summary)
    if examples and args.should_log:
        print(summary, file=sys.stderr)
    return kept


def _load_for_training(checkpoint: Checkpoint, source: ModelSettings, args: TrainSettings) -> Model:
    # Weights that are updated stay in float32: bfloat16 would round small steps away.
    if source.dtype in (None, "auto"):
        source.dtype = "bfloat16" if source.use_peft and args.bf16 else "float32"
    model = checkpoint.load(source.dtype, args.device, get_quantization_config(source))
    if source.use_peft:
        model.network.name_or_path = checkpoint.card.base_model  # PEFT records it; not the cache folder
        model.network = new_adapter(model.network, get_peft_config(source))
    return model


if __name__ == "__main__":
    run_command(main)
