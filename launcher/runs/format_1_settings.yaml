# What a setting meant if a config.yaml of run folder format 1 lacks it. migrations.py reads this, and its values never change.
# `settings` holds those of every run, `algo` the further ones of each algorithm's schema, and `entries` those of each
# entry that a user names, such as a reward component.
settings:
  seed: 42
  model:
    path: ???
    revision: main
    tokenizer: null
    tokenizer_kwargs: {}
    chat_template: null
    chat_template_kwargs: {}
    trust_remote_code: false
    dtype: auto
    quantization: null
    shared_prefix: true
    lora: {r: 0, alpha: 32.0, target_modules: null, dropout: 0.0, use_rslora: false, use_dora: false}
  dataset:
    _target_: ???
    path: null
    subset: null
    revision: null
    split: train
    columns: {}
    mixture: {}
    db_root: null
    limit: null
    streaming: false
    eval_path: null
    eval_split: null
    eval_size: 0.1
    stratify_by: null
    split_seed: 0
    system_prompt: null
    prompt_template: '{prompt}'
    text_template: null
    max_prompt_length: 1024
  reward:
    components: {}
    function: null
    max_error_rate: 0.1
    completions: auto
    timeout_seconds: 600.0
    sql: {match: set, timeout_seconds: 10.0, max_rows: 100000, max_memory_mb: 512, workers: 4}
    math: {timeout_seconds: 5.0, workers: 2}
    model: {path: null, revision: main, trust_remote_code: false, label: null, output: auto, include_prompt: true, max_length: 4096,
      batch_size: 16}
    reconstruction: {model: null, similarity: rouge, prompt_template: 'Given the text: {summary}

        Reconstruct the summarized text to the detailed:', max_length: 128, temperature: null, acc_scale: log, accuracy_w: 1000.0,
      threshold: 0.002, len_pen: 1.0, tfidf_corpus: null, batch_size: 16}
    expert_cache:
      sizes: [8, 16, 32]
      layers: middle
    code:
      partial_credit: false
      isolation: auto
      timeout_seconds: 10.0
      max_memory_mb: 1024
      max_output_mb: 16
      packages: []
      workers: 4
    judge:
      base_url: null
      model: null
      path: null
      template: 'Judge how well the response answers the request.


        <request>

        {prompt}

        </request>


        <response>

        {completion}

        </response>


        Give your reasons briefly. Then write a last line that holds only your verdict: {verdicts}.'
      choices: {}
      scale: [0.0, 10.0]
      max_tokens: 512
      temperature: 0.0
      api_key_variable: OPENAI_API_KEY
      max_concurrent: 16
      retries: 5
      timeout_seconds: 120.0
  rollout:
    max_completion_length: 256
    max_total_length: null
    min_completion_length: 0
    stop: []
    stop_at_box: false
    skip_special_tokens: true
    temperature: 1.0
    top_k: 0
    top_p: 1.0
    min_p: 0.0
    batch_size: null
    engine: auto
    max_staleness: 0
    vllm: {server_gpus: 0, memory_share: null, sleep: true, enforce_eager: false, startup_seconds: 900.0}
    tools:
      use: []
      describe: true
      max_turns: 4
      timeout_seconds: 5.0
      max_output_tokens: 256
      workers: 2
      search_corpus: null
      search_results: 3
  train:
    prompts_per_step: 8
    num_train_epochs: 1.0
    max_steps: null
    learning_rate: 1.0e-06
    lr_scheduler_type: constant_with_warmup
    lr_scheduler_kwargs: {}
    warmup_steps: 0
    optim: adamw_torch
    adam_beta1: 0.9
    adam_beta2: 0.999
    adam_epsilon: 1.0e-08
    weight_decay: 0.0
    max_grad_norm: 1.0
    gradient_checkpointing: null
    micro_batch_tokens: null
    logging_steps: 1
    eval_steps: 25%
    save_steps: 10m
    save_total_limit: 2
    log_prompts: null
    log_columns: []
    report_to: []
  eval:
    limit: null
    temperature: 0.0
    top_k: 0
    top_p: 1.0
    num_samples: 1
    max_completion_length: null
    min_completion_length: null
    prompt_template: null
    metrics: []
    pass_k: []
    pass_threshold: 1.0
    group_by: null
    sets: {}
    best: {}
    max_perplexity_ratio: null
    max_repetition_rise: null
    bertscore_model: FacebookAI/roberta-large
    bertscore_layer: null
  wandb:
    project: rl-launch
    entity: null
    tags: []
  env:
    _target_: null
    environment_factory: null
    args: {}
    tools: []
    tool_calls: auto
    max_turns: null
    max_turn_tokens: null
    timeout_seconds: 300.0
    max_concurrent: 512
  hardware:
    executor: auto
    nodes: 1
    gpus_per_node: null
    processes: null
    gpu_memory_gb: null
    gpu_model: null
    zero_stage: 2
    offload_optimizer: false
    check_memory: true
    stall_timeout: 30m
    wrapper: null
    python: null
    partition: null
    account: null
    qos: null
    constraint: null
    gpu_type: null
    cpus_per_task: 2
    memory_gb: null
    time: 4h
    signal_seconds: null
    max_requeues: 50
    max_idle_requeues: 3
    max_parallel: 64
    setup: []
    sbatch: {}
  search:
    trials: null
    objective: null
    sampler: tpe
    seed: 0
    parallel: 4
    reduction_factor: 3
    min_steps: 10%
    sbatch: {}
  name: null
  runs_dir: runs
  algo:
    _target_: ???
    args: {}
    num_generations: 8
    num_iterations: 1
    mini_batch_size: null
    beta: 0.0
    ref_model: null
    mask_truncated_completions: false
    vllm_importance_sampling_clip_max: 3.0
    router_aux_loss_coef: 0.0
algo:
  grpo: &id001 {loss_type: dapo, scale_rewards: group, epsilon: 0.2, epsilon_high: null, importance_sampling_level: token,
    use_bias_correction_kl: true, multi_objective_aggregation: sum_then_normalize, entropy_coef: 0.0, top_entropy_quantile: 1.0,
    dynamic_sampling: false, max_sampling_rounds: 10, difficulty_sampling: false, difficulty_weight: 0.2}
  cispo: *id001
  sapo: {loss_type: dapo, scale_rewards: group, epsilon: 0.2, epsilon_high: null, importance_sampling_level: token, use_bias_correction_kl: true,
    multi_objective_aggregation: sum_then_normalize, entropy_coef: 0.0, top_entropy_quantile: 1.0, dynamic_sampling: false,
    max_sampling_rounds: 10, difficulty_sampling: false, difficulty_weight: 0.2, sapo_temperature_pos: 1.0, sapo_temperature_neg: 1.05}
  distill: {loss_type: dapo, scale_rewards: group, epsilon: 0.2, epsilon_high: null, importance_sampling_level: token, use_bias_correction_kl: true,
    multi_objective_aggregation: sum_then_normalize, entropy_coef: 0.0, top_entropy_quantile: 1.0, dynamic_sampling: false,
    max_sampling_rounds: 10, difficulty_sampling: false, difficulty_weight: 0.2, teacher: null, divergence: sampled, jsd_beta: 0.5,
    teacher_coef: 1.0, reward_weight: 0.0}
  ppo: {gamma: 1.0, lam: 0.95, cliprange: 0.2, cliprange_value: 0.2, vf_coef: 0.1, value_learning_rate: null, whiten_advantages: true,
    use_score_scaling: false, use_score_norm: false, score_clip: null, adap_kl_ctrl: true, target: 6.0, horizon: 10000,
    early_stopping: false, target_kl: 1.0}
  summary_game: {gamma: 0.95, epsilon: 0.2, clamp_ref: true, clamp_update: false, no_is_correction: false, group_relative_norm: true,
    a2g_norm: true, rl_w: 1.0, ent_coef: 0.0001, lm_w: 0.0, freeze_role2: true, accuracy_w2: 0.01, len_pen2: 1.0, ref_model2: null}
entries:
  reward:
    components: {_target_: '', weight: 1.0, args: {}, datasets: []}
  dataset:
    mixture: {weight: null, rewards: [], kind: null, subset: null, revision: null, split: null, limit: null, db_root: null,
      eval_path: null, system_prompt: null, prompt_template: null, columns: {}}
  eval:
    sets: {path: null, split: test, subset: null, revision: null, kind: null, columns: {}, db_root: null, system_prompt: null,
      prompt_template: null, rewards: [], metrics: null, limit: null, temperature: null, top_k: null, top_p: null,
      num_samples: null, max_completion_length: null, group_by: null}
