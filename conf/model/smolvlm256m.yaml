# @package _global_
# A small model that sees images.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {r: 16}
