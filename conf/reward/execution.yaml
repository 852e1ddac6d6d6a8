components:
  execution:
    _target_: rewards.sql.reward.Execution
