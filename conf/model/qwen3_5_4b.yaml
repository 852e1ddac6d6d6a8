# @package _global_
model:
  path: Qwen/Qwen3.5-4B
  lora: {r: 16}
