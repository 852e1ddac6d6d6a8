components:
  math:
    _target_: rewards.maths.reward.Accuracy
