# Dream-7B proposes thoughts for HumanEval, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run humaneval/dream
extends: humaneval/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
  schedule: dream
  order: entropy
