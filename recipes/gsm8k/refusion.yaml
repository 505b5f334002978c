# Slot planning with ReFusion on GSM8K, and its baselines. One or more 80 GB GPUs; the paper used four.
#   slotwise run gsm8k/refusion
extends: shared/slots
values:
  task: gsm8k
