# ZeRO-2: gradients and optimiser state are divided among the GPUs. For full fine-tuning.
#   accelerate launch --config_file recipes/accelerate/zero2.yaml --num_processes 4 train/sft.py ...
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 2
