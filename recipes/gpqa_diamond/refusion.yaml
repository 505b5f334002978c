# Slot planning with ReFusion on GPQA-Diamond, and its baselines. One or more 80 GB GPUs; the paper used four.
#   slotwise run gpqa_diamond/refusion
extends: shared/slots
values:
  task: gpqa_diamond
