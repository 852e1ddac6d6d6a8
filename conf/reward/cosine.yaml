components:
  cosine:
    _target_: rewards.sql.reward.Cosine
    args: {sql: "${reward.sql}"}
