# @package _global_
defaults:
  - override /reward: math
dataset:
  _target_: algorithms.data.dots.Dots
  eval_size: 48
  prompt_template: "{problem} Reply with a number."
rollout:
  max_completion_length: 8
