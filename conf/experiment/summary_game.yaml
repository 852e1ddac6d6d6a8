# @package _global_
# The summarise-and-reconstruct game, after one run's settings. Its code could not be found, so the formulas are our
# reading of them. Deliberate differences:
# - a step here is a rollout of 16 updates, so each count of steps is the original's divided by 16;
# - metrics are logged every 10 steps, where the original logged every 5 minutes;
# - XSum is its publisher's copy, and 5% of it is held out (dataset.eval_split=validation uses that split instead);
# - the original gives no lengths for training: a summary has up to 64 tokens here, and a reconstruction 128.
defaults:
  - override /model: gpt2
  - override /dataset: xsum
  - override /reward: reconstruction
  - override /algo: summary_game
seed: 0
model:
  lora: {r: 0}
dataset:
  prompt_template: "{text}\nTL;DR: "  # the original's, with its space, though GPT-2 does better without
  text_template: "{text}\nTL;DR: {summary}"
algo:
  ref_model: nbtpj/summ_gpt2_tldr_xsum  # or a run of your own: launch algo=sft model=gpt2 dataset=xsum
train:
  prompts_per_step: 32
  max_steps: 6250
  learning_rate: 3e-7
  warmup_steps: 12.5
  max_grad_norm: 0.5
  weight_decay: 1e-5
  logging_steps: 10
  eval_steps: 125
  save_steps: 125
eval:
  limit: 20000
  prompt_template: "{text}\nTL;DR:"
  min_completion_length: 15
  max_completion_length: 40
  metrics: [rouge, bertscore]
  best: {rouge1: 1.0, rouge2: 2.0, bertscore_f1: 0.25}
