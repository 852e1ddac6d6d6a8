components:
  cosine:
    _target_: rewards.sql.reward.Cosine
