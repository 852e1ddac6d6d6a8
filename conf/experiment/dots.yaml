# @package _global_
# SmolVLM learns on a CPU to count the dots in a drawn picture. See docs/images.md.
defaults:
  - override /model: smolvlm256m
  - override /dataset: dots
model:
  image_processor_kwargs: {do_image_splitting: false}  # one tile of 64 tokens, where it would make 17
train:
  prompts_per_step: 4
  max_steps: 24
  eval_steps: 100%
