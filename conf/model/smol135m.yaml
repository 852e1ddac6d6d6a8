# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16}
train:
  learning_rate: 3e-4
