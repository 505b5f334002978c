# Dream-7B proposes thoughts for ARC-Challenge, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run arc_challenge/dream
extends: arc_challenge/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
  schedule: dream
  order: entropy
