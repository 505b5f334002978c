# The papers' own accuracies, in percent. Reports show those of a recipe's task, labelled as published.
# Diffuse Thinking tests on its own Game of 24 puzzles and on 3-city trips, and does not say which GPQA set.
published:
  gsm8k:
    "McDiffuSE, Table 1":
      Llama-3.1 8B: 83.48
      Qwen2.5 7B: 88.02
      Qwen3 8B: 88.21
      LLaDA 8B: 84.50
      Dream 7B: 84.31
      ReFusion: 85.64
      ReFusion in sequential order: 77.56
      ReFusion in random order: 66.87
      McDiffuSE: 87.91
  math500:
    "McDiffuSE, Table 1":
      Llama-3.1 8B: 35.90
      Qwen2.5 7B: 46.50
      Qwen3 8B: 46.20
      LLaDA 8B: 36.70
      Dream 7B: 42.90
      ReFusion: 42.90
      ReFusion in sequential order: 38.90
      ReFusion in random order: 29.10
      McDiffuSE: 47.80
  arc_challenge:
    "McDiffuSE, Table 1":
      Llama-3.1 8B: 83.32
      Qwen2.5 7B: 87.80
      Qwen3 8B: 88.40
      LLaDA 8B: 84.09
      Dream 7B: 84.95
      ReFusion: 87.98
      ReFusion in sequential order: 87.09
      ReFusion in random order: 80.98
      McDiffuSE: 88.68
    "Diffuse Thinking, Table 1: untuned proposers, judged by Llama3.3-70B":
      Llama3-8B: 80
      Mistral-7B: 81
      Deepseek-7B: 82
      LLaDA-8B: 82
      Dream-7B: 83
    "Diffuse Thinking, Table 2: pass@5 of single steps":
      Llama3-8B: 88
      Mistral-7B: 83
      Deepseek-7B: 85
      LLaDA-8B: 87
      Dream-7B: 89
  gpqa_diamond:
    "McDiffuSE, Table 1":
      Llama-3.1 8B: 31.14
      Qwen2.5 7B: 16.94
      Qwen3 8B: 23.13
      LLaDA 8B: 21.39
      Dream 7B: 25.42
      ReFusion: 30.45
      ReFusion in sequential order: 33.43
      ReFusion in random order: 27.63
      McDiffuSE: 34.78
    "Diffuse Thinking, Table 1: untuned proposers, judged by Llama3.3-70B":
      Llama3-8B: 32
      Mistral-7B: 33
      Deepseek-7B: 33
      LLaDA-8B: 33
      Dream-7B: 37
    "Diffuse Thinking, Table 2: pass@5 of single steps":
      Llama3-8B: 55
      Mistral-7B: 25
      Deepseek-7B: 33
      LLaDA-8B: 57
      Dream-7B: 56
  mbpp:
    "McDiffuSE, Table 1":
      Llama-3.1 8B: 25.49
      Qwen2.5 7B: 64.90
      Qwen3 8B: 69.81
      LLaDA 8B: 32.16
      Dream 7B: 53.23
      ReFusion: 54.12
      ReFusion in sequential order: 50.58
      ReFusion in random order: 21.40
      McDiffuSE: 73.57
  humaneval:
    "McDiffuSE, Table 1":
      Llama-3.1 8B: 59.76
      Qwen2.5 7B: 71.78
      Qwen3 8B: 76.24
      LLaDA 8B: 35.40
      Dream 7B: 57.24
      ReFusion: 62.05
      ReFusion in sequential order: 62.18
      ReFusion in random order: 32.60
      McDiffuSE: 78.37
  game24:
    "Diffuse Thinking, Table 1: untuned proposers, judged by Llama3.3-70B":
      Llama3-8B: 12
      Mistral-7B: 8
      Deepseek-7B: 12
      LLaDA-8B: 12
      Dream-7B: 13
    "Diffuse Thinking, Table 2: pass@5 of single steps":
      Llama3-8B: 15
      Mistral-7B: 6.5
      Deepseek-7B: 12.5
      LLaDA-8B: 16.5
      Dream-7B: 18.5
  trip_planning:
    "Diffuse Thinking, Table 1: untuned proposers, judged by Llama3.3-70B":
      Llama3-8B: 4
      Mistral-7B: 7
      Deepseek-7B: 11
      LLaDA-8B: 16
      Dream-7B: 29
    "Diffuse Thinking, Table 2: pass@5 of single steps":
      Llama3-8B: 33
      Mistral-7B: 33
      Deepseek-7B: 36
      LLaDA-8B: 60
      Dream-7B: 47
