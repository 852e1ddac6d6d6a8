defaults:
  - qatch
components:
  qatch: {weight: 0.85}
  format: {_target_: rewards.tags.format_reward, weight: 0.10}
  tag_count: {_target_: rewards.tags.tag_count_reward, weight: 0.05}
