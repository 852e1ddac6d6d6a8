defaults:
  - /schema/grpo@_here_
_target_: algorithms.grpo.GRPO
