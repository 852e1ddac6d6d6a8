# @package _global_
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  lora: {r: 16}
