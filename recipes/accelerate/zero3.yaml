# ZeRO-3: the weights are divided too, from the moment they load.
#   accelerate launch --config_file recipes/accelerate/zero3.yaml --num_processes 4 train/sft.py ...
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 3
