components:
  reconstruction:
    _target_: rewards.summaries.reconstruction.Reconstruction
reconstruction:
  model: openai-community/gpt2
