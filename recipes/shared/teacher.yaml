# For a task with no worked solutions: the evaluator's server also writes the chains that records come from.
# Extend it before shared/think.
stages:
  chains:
    command: sample
    task: $task
    data: $train_data
    exclude_held_out: $data
    model_name_or_path: $evaluator
    server_url: $evaluator_url
  records:
    chains: $output_dir/chains.jsonl
