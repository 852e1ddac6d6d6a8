defaults:
  - grpo
_target_: algorithms.stock_trl.grpo.StockGRPO
