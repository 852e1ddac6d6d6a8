# GSPO (arXiv 2507.18071): one ratio per completion, which stays far closer to 1 than a token's.
defaults:
  - grpo
importance_sampling_level: sequence
loss_type: grpo
epsilon: 3e-4
epsilon_high: 4e-4
num_iterations: 2  # or every ratio would be 1
