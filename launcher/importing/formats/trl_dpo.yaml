name: a TRL DPO config
extends: trl
recognised_by: [beta, loss_type, max_prompt_length]
groups: {algo: dpo}
notes:
  - It is taken for DPO because it has beta, loss_type or max_prompt_length. KTO and ORPO are not built.
  - A row that is too long is dropped, where TRL cut it.
defaults: {learning_rate: 1.0e-6, max_length: 1024}
keys:
  per_device_train_batch_size: {by: rows_per_step}
  beta: algo.beta
  max_length: {to: rollout.max_completion_length, skip: [null]}
  loss_type: {to: algo.args.loss_type, skip: [sigmoid]}
  label_smoothing: {to: algo.args.label_smoothing, skip: [0]}
no_effect:
  it only changes speed: precompute_ref_*
