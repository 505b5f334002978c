# Slot planning with ReFusion on ARC-Challenge, and its baselines. One or more 80 GB GPUs; the paper used four.
#   slotwise run arc_challenge/refusion
extends: shared/slots
values:
  task: arc_challenge
