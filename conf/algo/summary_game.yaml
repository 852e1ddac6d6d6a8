# @package _global_
defaults:
  - /schema/summary_game@algo
  - override /dataset: xsum
  - override /reward: reconstruction
algo:
  _target_: algorithms.summary_game.SummaryGame
  num_generations: 4
  num_iterations: 2
  mini_batch_size: 16
  beta: 0.1
