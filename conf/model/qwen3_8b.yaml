# @package _global_
model:
  path: Qwen/Qwen3-8B
  lora: {r: 16}
train:
  learning_rate: 1e-5
