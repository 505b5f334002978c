# SmolLM2-135M becomes a Dream-style diffusion model that writes Game of 24 steps. Two CPU cores.
#   slotwise run game24/smollm2_dream
output_dir: runs/game24/smollm2_dream
stages:
  thoughts:
    command: thoughts
    task: game24
    task_kwargs: {whole_numbers: true}
  adapter:
    command: sft
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    family: dream
    attention: steps
    records_per_row: 8
    dataset_name: $output_dir/thoughts.jsonl
    learning_rate: 1e-3
    warmup_steps: 0.05
    per_device_train_batch_size: 1
    max_steps: 300
    logging_steps: 50
    eval_on_start: true
    eval_fraction: 0.005
    eval_samples: 4
  denoise:
    command: eval
    task: game24
    adapter: $output_dir/adapter
    limit: 10
