components:
  reconstruction:
    _target_: rewards.summaries.reconstruction.Reconstruction
    args: {reconstruction: "${reward.reconstruction}"}
reconstruction:
  model: openai-community/gpt2
