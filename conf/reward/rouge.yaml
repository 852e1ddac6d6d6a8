components:
  rouge:
    _target_: rewards.summaries.gold.Rouge
    args: {use_stemmer: false}
