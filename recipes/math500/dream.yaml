# Dream-7B proposes thoughts for MATH-500, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run math500/dream
extends: math500/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
  schedule: dream
  order: entropy
