# Dream-7B proposes thoughts for GPQA-Diamond, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run gpqa_diamond/dream
extends: gpqa_diamond/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
  schedule: dream
  order: entropy
