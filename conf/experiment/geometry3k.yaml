# @package _global_
# GRPO on geometry problems with diagrams. The model, data, image sizes, lengths, rate and KL penalty are those of EasyR1's
# example, whose authors report 0.24 to 0.38 on the test set. Deliberate differences:
# - the vision tower is frozen, where it trains that too;
# - 128 prompts by 5 completions make one update, where it takes 512 by 5 for four, so it runs as many updates;
# - the reward is the boxed answer alone, with no share for <think> tags, and evaluation is greedy.
defaults:
  - override /model: qwen_vl3b
  - override /dataset: math
  - override /hardware: h100x8
model:
  lora: {r: 0}
  image_processor_kwargs: {min_pixels: 262144, max_pixels: 4194304}
dataset:
  path: hiyouga/geometry3k
  eval_split: test
  max_prompt_length: 2048
algo:
  num_generations: 5
  beta: 0.01
rollout:
  max_completion_length: 2048
train:
  prompts_per_step: 128
  num_train_epochs: 15
  learning_rate: 1e-6
