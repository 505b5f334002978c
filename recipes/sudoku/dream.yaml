# Dream-7B proposes thoughts for 6x6 Sudoku, before and after tuning. One 80 GB GPU, and the server of shared/think.yaml.
#   slotwise run sudoku/dream
extends: sudoku/llada
values:
  model: Dream-org/Dream-v0-Instruct-7B
