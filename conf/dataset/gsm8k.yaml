# @package _global_
defaults:
  - math
dataset:
  path: openai/gsm8k
  subset: main
  max_prompt_length: 512
rollout:
  max_completion_length: 384
