defaults:
  - /schema/ppo@_here_
_target_: algorithms.ppo.PPO
num_iterations: 4
beta: 0.2
