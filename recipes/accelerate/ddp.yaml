# A copy of the model on each GPU of one machine. The fastest choice for LoRA and QLoRA.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 4 train/sft.py ...
distributed_type: MULTI_GPU
num_processes: 8
