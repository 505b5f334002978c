# ZeRO-3 with weights and optimiser state in host memory. DeepSpeed compiles its AdamW on first use.
#   accelerate launch --config_file recipes/accelerate/zero3_offload.yaml --num_processes 2 train/sft.py ...
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: cpu
