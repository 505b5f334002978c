# One GPU: the first that is visible.
#   accelerate launch --config_file recipes/accelerate/one_gpu.yaml train/sft.py ...
distributed_type: "NO"
num_processes: 1
