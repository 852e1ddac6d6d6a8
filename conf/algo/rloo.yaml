defaults:
  - grpo
_target_: algorithms.rloo.RLOO
loss_type: dr_grpo  # REINFORCE on whole completions, up to a constant factor
scale_rewards: none
