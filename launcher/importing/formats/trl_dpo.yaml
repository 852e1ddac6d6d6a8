name: a TRL DPO config
extends: trl
recognised_by: [beta]
groups: {algo: dpo}
notes:
  - A row that is too long is dropped, where TRL cut it.
defaults: {learning_rate: 1.0e-6}
keys:
  per_device_train_batch_size: {by: rows_per_step}
  beta: algo.beta
  max_length: {to: rollout.max_completion_length, skip: [null]}
  loss_type: {to: algo.args.loss_type, skip: [sigmoid]}
  label_smoothing: {to: algo.args.label_smoothing, skip: [0]}
no_effect:
  it only changes speed: precompute_ref_*
