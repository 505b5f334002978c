# Slot planning with ReFusion on MATH-500, and its baselines. One or more 80 GB GPUs; the paper used four.
#   slotwise run math500/refusion
extends: shared/slots
values:
  task: math500
