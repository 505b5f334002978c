# ZeRO-3 on two machines of eight GPUs, with output_dir on a file system that both share. On each machine:
#   accelerate launch --config_file recipes/accelerate/multi_node.yaml \
#       --machine_rank RANK --main_process_ip ADDRESS_OF_RANK_0 train/sft.py ...
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 16
main_process_port: 29500
same_network: true
rdzv_backend: static
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
