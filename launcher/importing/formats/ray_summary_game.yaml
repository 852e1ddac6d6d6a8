name: Ray's params.json of the summary game
recognised_by: [rollout_game, per_device_query_rollout_batch_size]
groups: {algo: summary_game, dataset: xsum, reward: reconstruction}
defaults: {lora: false, mini_epoch: 1, n_generate: 4}
notes:
  - The game's code could not be found, so its formulas are our reading of these keys.
keys:
  per_device_query_rollout_batch_size: {by: game_batch}
  n_generate: algo.num_generations
  mini_epoch: algo.num_iterations
  rollout_game: {only: [baseline3v2], why: only baseline3v2 is built}
  rl_algo: {only: [on_policy], why: training is on-policy}
  constraint_type: {only: [kl], why: the constraint is a KL penalty}
  model_name_or_path: {to: model.path, rename: &models {gpt2: openai-community/gpt2}}
  tokenizer_name: {by: own_tokenizer}
  train_from_raw: {only: [true], why: "to start from the reference, name it in model.path"}
  causal_model: {only: [true]}
  lora: {cases: {true: {model.lora.r: 16}, false: {model.lora.r: 0}}}
  trust_remote_code: {only: [false], harmless: true, why: "read the model's code, then set model.trust_remote_code=true"}
  pretrained_role2_name_or_path: {to: reward.reconstruction.model, rename: *models}
  ref_role1_name_or_path: {to: algo.ref_model, rename: *models, when: beta_coef}
  ref_role2_name_or_path: {to: algo.ref_model2, rename: *models, when: "!freeze_role2"}
  only_train_role1: algo.freeze_role2
  freeze_role2: algo.freeze_role2
  dataset_name: dataset.path
  dataset_config_name: dataset.subset
  train_split_name: dataset.split
  text_col: {only: [text, document, article], to: dataset.columns.document}
  label_col: {only: [summary, highlights], to: dataset.columns.summary}
  block_size: {by: room_for_documents}
  n_augment: {only: [0]}
  lm_fraction: {only: [-1]}
  prompt_0: {only: ["{text}"]}
  prompt_1: dataset.prompt_template
  prompt_2: {to: reward.reconstruction.prompt_template, rename: {"Given the text: {role1_output}\nReconstruct the summarized text to the detailed:": "Given the text: {summary}\nReconstruct the summarized text to the detailed:"}}
  prompt_eval: eval.prompt_template
  text_template: dataset.text_template
  beta_coef: algo.beta
  gamma: algo.gamma
  epsilon: algo.epsilon
  clamp_ref: algo.clamp_ref
  clamp_update: algo.clamp_update
  no_is_correction: algo.no_is_correction
  group_relative_norm: algo.group_relative_norm
  a2g_norm: algo.a2g_norm
  rl_w: algo.rl_w
  ent_coef: algo.ent_coef
  lm_w: algo.lm_w
  rollout_config.acc_scale: reward.reconstruction.acc_scale
  rollout_config.accuracy_w: reward.reconstruction.accuracy_w
  rollout_config.len_pen: reward.reconstruction.len_pen
  rollout_config.threshold: reward.reconstruction.threshold
  rollout_config.similarity_fn: {cases: {rouge: {reward.reconstruction.similarity: rouge}, tfidf: {reward.reconstruction.similarity: tfidf}}}
  rollout_config.accuracy_w2: algo.accuracy_w2
  rollout_config.len_pen2: algo.len_pen2
  sample_config.do_sample: {only: [true], why: training needs sampling}
  sample_config.temperature: rollout.temperature
  sample_config.min_new_tokens: rollout.min_completion_length
  sample_config.max_new_tokens: rollout.max_completion_length
  inference_config.temperature: eval.temperature  # 0 is greedy, even with sampling on
  inference_config.do_sample: {cases: {false: {eval.temperature: 0}}, only: [true]}
  inference_config.min_new_tokens: eval.min_completion_length
  inference_config.max_new_tokens: eval.max_completion_length
  seed: seed
  learning_rate: train.learning_rate
  lr_scheduler_type: {to: train.lr_scheduler_type, rename: {constant: constant_with_warmup}}
  num_warmup_steps: {to: train.warmup_steps, updates: true}
  max_train_steps: {to: train.max_steps, updates: true}
  max_train_rollouts: {by: rollout_limit}
  grad_norm: train.max_grad_norm
  weight_decay: train.weight_decay
  gradient_checkpoint: {to: train.gradient_checkpointing, skip: [false]}
  checkpoint_interval: {to: train.save_steps, updates: true}
  eval_interval: {to: train.eval_steps, updates: true}
  log_interval: {by: logging_interval}
  trunc_eval: eval.limit
  tune_metrics: {by: ranking}
  test_gen: {only: [true], harmless: true}
  test_clm: &other_test {only: [false], harmless: true, why: only generation is evaluated}
  test_glue: *other_test
  push_to_hub: {only: [false], harmless: true, why: upload with launch export --push}
no_effect:
  it describes the original's scripts and folders: _dataset _scenario base_path script log_rollout_txt
  the hardware settings and the plan decide it: >-
    cpu_per_worker gpu_per_worker mixed_precision need_attn_mask per_device_eval_batch_size use_deepspeed zero_config
    vllm_* use_slow_tokenizer
  on-policy training keeps no buffer: buffer_max_size
  eval.limit says it: trunc_evals keep_eval_size
  TF-IDF is fitted on the training documents, and no pickle is opened: vectorizer_path
