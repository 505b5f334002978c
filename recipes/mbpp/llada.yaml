# LLaDA-8B proposes thoughts for MBPP, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run mbpp/llada
extends: [shared/think, shared/denoise]
values:
  task: mbpp
  model: GSAI-ML/LLaDA-8B-Instruct
  width: 256  # a thought is a whole function
  length: 1024
