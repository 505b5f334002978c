# Dream-7B proposes thoughts for 3-city Trip Planning, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run trip_planning/dream --data trip_planning.json
extends: trip_planning/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
