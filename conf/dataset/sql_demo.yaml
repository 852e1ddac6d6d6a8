# @package _global_
defaults:
  - override /reward: qatch
dataset:
  _target_: algorithms.data.sql_demo.SqlDemo
  eval_size: 32
  system_prompt: Answer with one SQL query.
  prompt_template: "{schema}\n{question}"
rollout:
  max_completion_length: 24
train:
  prompts_per_step: 4
