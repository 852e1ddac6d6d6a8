components:
  qatch:
    _target_: rewards.sql.reward.Qatch
