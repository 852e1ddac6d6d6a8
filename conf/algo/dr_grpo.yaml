# Dr. GRPO (arXiv 2503.20783): no bias towards long wrong answers, or towards groups with little spread.
defaults:
  - grpo
loss_type: dr_grpo
scale_rewards: none
