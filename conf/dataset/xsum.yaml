# @package _global_
defaults:
  - override /reward: rouge
dataset:
  _target_: algorithms.data.summaries.Summaries
  path: EdinburghNLP/xsum
  eval_size: 0.05
  max_prompt_length: 896  # leaves GPT-2 room for a summary; a longer document is cut
  prompt_template: "{text}\nTL;DR:"
rollout:
  max_completion_length: 64
  min_completion_length: 5
eval:
  metrics: [rouge]
