# One GPU, even if more are visible.
#   accelerate launch --config_file recipes/accelerate/one_gpu.yaml train/sft.py ...
distributed_type: "NO"
num_processes: 1
gpu_ids: "0"
