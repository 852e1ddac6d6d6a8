# @package _global_
defaults:
  - override /reward: math
dataset:
  _target_: algorithms.data.maths.Arithmetic
  eval_size: 64
  system_prompt: Reply with a number.
  prompt_template: "{problem}"
rollout:
  max_completion_length: 12
train:
  prompts_per_step: 4
  num_train_epochs: 0.15
  eval_steps: 50%
