name: a TRL or open-r1 SFT config
extends: trl
recognised_by: [packing, max_seq_length, dataset_text_field, completion_only_loss, max_length]
groups: {algo: sft}
notes:
  - Only completions are learnt from, and a row that is too long is dropped, where TRL cut it.
defaults: {learning_rate: 2.0e-5, max_length: 1024}
keys:
  per_device_train_batch_size: {by: rows_per_step}
  max_length: &length {to: [dataset.max_prompt_length, rollout.max_completion_length], skip: [null]}
  max_seq_length: *length
  lora_dropout: {to: model.lora.dropout, when: use_peft}
  neftune_noise_alpha: {to: algo.args.neftune_noise_alpha, skip: [null]}
  packing: {only: [false], why: add +algo.args.packing=true with train.max_steps}
  completion_only_loss: {only: [true]}
no_effect: {}
