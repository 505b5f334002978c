# Dream-7B proposes thoughts for Game of 24, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run game24/dream --data 24.csv
extends: game24/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
