# @package _global_
defaults:
  - /schema/sft@algo
algo:
  _target_: algorithms.stock_trl.supervised.Supervised
  num_generations: 1
eval:
  metrics: [perplexity]
