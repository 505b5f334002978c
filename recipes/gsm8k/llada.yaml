# LLaDA-8B proposes thoughts for GSM8K, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run gsm8k/llada
extends: [shared/think, shared/denoise]
values:
  task: gsm8k
  model: GSAI-ML/LLaDA-8B-Instruct
