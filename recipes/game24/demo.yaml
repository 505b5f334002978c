# Game of 24 by propose-evaluate, with every model trained on the spot. Two CPU cores.
#   slotwise run game24/demo
output_dir: runs/demo/game24
stages:
  # The base learns the rules from legal moves, good and bad alike.
  moves:
    <<: &records
      command: thoughts
      task: game24
      task_kwargs: {whole_numbers: true}
    any_move: true
  base:
    <<: &small
      command: sft
      use_muon: true
      learning_rate: 4e-3
      adam_beta2: 0.99
      warmup_steps: 0.03
      lr_scheduler_type: linear
      logging_steps: 500
      save_steps: 1000
      save_total_limit: 1
    from_scratch: true
    family: llada
    model_init_kwargs: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, attention_bias: true}
    dataset_name: $output_dir/moves.jsonl
    per_device_train_batch_size: 64
    max_steps: 2500

  # The adapter learns which moves lead to 24.
  thoughts: *records
  adapter:
    <<: *small
    model_name_or_path: $output_dir/base
    dataset_name: $output_dir/thoughts.jsonl
    lora_r: 32
    lora_alpha: 32
    lora_dropout: 0
    per_device_train_batch_size: 64
    max_steps: 3500

  # The evaluator learns whether the numbers that are left can still make 24.
  verdicts:
    <<: *records
    unit: verdict
  evaluator:
    <<: *small
    from_scratch: true
    family: autoregressive
    model_init_kwargs: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2}
    dataset_name: $output_dir/verdicts.jsonl
    per_device_train_batch_size: 256
    max_steps: 1500

  think_without_adapter: &think
    command: eval
    task: game24
    split: validation
    model_name_or_path: $output_dir/base
    method: think
    evaluator: $output_dir/evaluator
    proposals: 32
    beam: 5
    threshold: 0.9
  think:
    <<: *think
    adapter: $output_dir/adapter
