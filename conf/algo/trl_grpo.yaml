defaults:
  - grpo
_target_: algorithms.trl_adapter.StockGRPO
