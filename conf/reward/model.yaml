components:
  model:
    _target_: rewards.learned.RewardModel
model:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english  # sentiment, for a first trial
