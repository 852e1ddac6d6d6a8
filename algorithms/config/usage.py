"""Annotations that several config sections share: when a run uses a setting, and what a derived one depends on."""

from rewards.setting_marks import UsedIf

IN_TRAINING = UsedIf(lambda run: run.trains)
IN_TRAINING_ROLLOUTS = UsedIf(lambda run: run.samples_in_training)
IN_ANY_ROLLOUT = UsedIf(lambda run: run.samples_in_training or run.all_rewards.all_components())

OF_THE_LEARNING_RATE = ("algo", "model", "model.path", "model.lora.r")
"""The config keys that a derived learning rate depends on."""
OF_THE_LENGTHS = ("algo", "dataset*", "env*", "eval.sets*", "model", "model.path", "model.chat_template*", "*_length")
"""The config keys that the derived length limits of prompts and completions depend on."""
OF_THE_VISION = ("dataset*", "env*", "eval.sets*", "model", "model.path")
"""The config keys that decide whether a run needs its model's vision tower."""
