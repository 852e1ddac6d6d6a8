# @package _global_
reward:
  components:
    cache_reward:
      _target_: rewards.experts.reward.CacheReward
    repetition_penalty:  # at weight 0 it only logs `repetition`
      _target_: rewards.repetition.RepetitionPenalty
      weight: 0.0
eval:
  temperature: 1.0  # greedy text repeats itself, and so reuses experts, far more than what training sees
  metrics: [perplexity, cache_curve]
  # Repeated text reuses experts perfectly, so this reward invites a collapse.
  max_perplexity_ratio: 1.5
  max_repetition_rise: 0.3
