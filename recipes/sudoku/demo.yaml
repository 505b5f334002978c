# 6x6 Sudoku by slot planning, one row to a slot, with a model trained on the spot. Two CPU cores.
#   slotwise run sudoku/demo
output_dir: runs/demo/sudoku
stages:
  answers:
    command: thoughts
    task: sudoku
    limit: 8000
  model:
    command: sft
    from_scratch: true
    family: llada
    model_init_kwargs:
      hidden_size: 48
      intermediate_size: 96
      num_hidden_layers: 4
      num_attention_heads: 3
      attention_bias: true
      rope_theta: 30
    dataset_name: $output_dir/answers.jsonl
    use_muon: true
    learning_rate: 5e-3
    adam_beta2: 0.99
    warmup_steps: 0.03
    per_device_train_batch_size: 24
    max_steps: 2200
    logging_steps: 400
    save_total_limit: 1

  sequential: &slots
    command: eval
    task: sudoku
    task_kwargs: {clues: 12}  # harder than the training puzzles, which have 14
    limit: 150
    model_name_or_path: $output_dir/model
    method: sequential
    slot_size: 7
    slots_per_block: 6
    token_threshold: 0.9
  confidence:
    <<: *slots
    method: confidence
  mcts:
    <<: *slots
    method: mcts
    simulations: 256
    exploration: 1.4
    terminal_value: reward
