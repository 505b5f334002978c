"""`accelerate launch train/sft.py` or `slotwise sft`: tune a model on records with its family's objective."""

import atexit
import dataclasses
from pathlib import Path
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import set_seed
from trl import get_peft_config, get_quantization_config

from slotwise.errors import InputError, run_command
from slotwise.files import write_json
from slotwise.models.adapters import new_adapter
from slotwise.models.loading import Checkpoint
from slotwise.models.model import Model
from slotwise.settings import library_versions, parse
from slotwise.train.causal import CausalTrainer
from slotwise.train.plan import make_plan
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
    plan = make_plan(data, source, args)
    model = _load_for_training(plan.checkpoint, source, args)
    # TRL's loss reads the head's own weights, so it would not train an adapter on them.
    ours = model.family.diffusion or isinstance(model.network.get_output_embeddings(), BaseTunerLayer)
    if ours and args.loss_type != "nll":
        raise InputError(f"loss_type {args.loss_type} cannot train an adapter on lm_head")
    return (ObjectiveTrainer if ours else CausalTrainer)(model, plan, args)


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
