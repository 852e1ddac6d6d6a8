# @package _global_
defaults:
  - /schema/dpo@algo
algo:
  _target_: algorithms.stock_trl.supervised.Supervised
  num_generations: 1
  beta: 0.1
eval:
  metrics: [perplexity]
