components:
  qatch:
    _target_: rewards.sql.reward.Qatch
    args: {sql: "${reward.sql}"}
