# Dream-7B proposes thoughts for GSM8K, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run gsm8k/dream
extends: gsm8k/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
  schedule: dream
  order: entropy
