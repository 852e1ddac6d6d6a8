# The shapes of the models that conf/model names, from their config.json, so that a preset plans without the Hub.
# `parameters` is the published count, against which a test checks each shape.
HuggingFaceTB/SmolLM2-135M-Instruct:
  parameters: 134_515_008
  config: &smol {model_type: llama, vocab_size: 49152, max_position_embeddings: 8192, tie_word_embeddings: true,
    hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30, num_attention_heads: 9, num_key_value_heads: 3}
HuggingFaceTB/SmolLM2-360M-Instruct:
  parameters: 361_821_120
  config: {<<: *smol,
    hidden_size: 960, intermediate_size: 2560, num_hidden_layers: 32, num_attention_heads: 15, num_key_value_heads: 5}
openai-community/gpt2:
  parameters: 124_439_808
  config: {model_type: gpt2}
Qwen/Qwen2.5-0.5B-Instruct:
  parameters: 494_032_768
  config: &qwen {model_type: qwen2, vocab_size: 151936, max_position_embeddings: 32768, tie_word_embeddings: true,
    hidden_size: 896, intermediate_size: 4864, num_hidden_layers: 24, num_attention_heads: 14, num_key_value_heads: 2}
Qwen/Qwen2.5-1.5B-Instruct:
  parameters: 1_543_714_304
  config: {<<: *qwen, hidden_size: 1536, intermediate_size: 8960, num_hidden_layers: 28, num_attention_heads: 12}
Qwen/Qwen2.5-3B-Instruct:
  parameters: 3_085_938_688
  config: {<<: *qwen, hidden_size: 2048, intermediate_size: 11008, num_hidden_layers: 36, num_attention_heads: 16}
Qwen/Qwen2.5-7B-Instruct: &qwen7b
  parameters: 7_615_616_512
  config: {<<: *qwen, vocab_size: 152064, tie_word_embeddings: false,
    hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28, num_attention_heads: 28, num_key_value_heads: 4}
Qwen/Qwen2.5-Coder-7B-Instruct: *qwen7b
Qwen/Qwen2.5-14B-Instruct:
  parameters: 14_770_033_664
  config: {<<: *qwen, vocab_size: 152064, tie_word_embeddings: false,
    hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 48, num_attention_heads: 40, num_key_value_heads: 8}
Qwen/Qwen2.5-32B-Instruct:
  parameters: 32_763_876_352
  config: {<<: *qwen, vocab_size: 152064, tie_word_embeddings: false,
    hidden_size: 5120, intermediate_size: 27648, num_hidden_layers: 64, num_attention_heads: 40, num_key_value_heads: 8}
Qwen/Qwen3-0.6B:
  thinks: true
  parameters: 596_049_920
  config: &qwen3 {model_type: qwen3, vocab_size: 151936, max_position_embeddings: 40960, tie_word_embeddings: true,
    head_dim: 128, num_key_value_heads: 8,
    hidden_size: 1024, intermediate_size: 3072, num_hidden_layers: 28, num_attention_heads: 16}
Qwen/Qwen3-8B:
  thinks: true
  parameters: 8_190_735_360
  config: {<<: *qwen3, tie_word_embeddings: false,
    hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 36, num_attention_heads: 32}
meta-llama/Llama-3.1-8B-Instruct:
  parameters: 8_030_261_248
  config: {model_type: llama, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: false,
    hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8}
meta-llama/Llama-3.3-70B-Instruct:
  parameters: 70_553_706_496
  config: {model_type: llama, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: false,
    hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80, num_attention_heads: 64, num_key_value_heads: 8}
TIGER-Lab/MAmmoTH-13B:  # not from its config.json: Llama 2 13B's shape and count, with a padding token added
  parameters: 13_015_874_560
  config: {model_type: llama, vocab_size: 32001, max_position_embeddings: 4096, tie_word_embeddings: false,
    hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 40, num_attention_heads: 40}
allenai/OLMoE-1B-7B-0125-Instruct:
  parameters: 6_919_161_856
  config: {model_type: olmoe, vocab_size: 50304, max_position_embeddings: 4096, tie_word_embeddings: false,
    num_experts: 64, num_experts_per_tok: 8,
    hidden_size: 2048, intermediate_size: 1024, num_hidden_layers: 16, num_attention_heads: 16}
ibm-granite/granite-4.0-350m:
  parameters: 352_379_904
  config: {model_type: granitemoehybrid, vocab_size: 100352, max_position_embeddings: 32768, tie_word_embeddings: true,
    num_local_experts: 0, num_experts_per_tok: 0, shared_intermediate_size: 2048, position_embedding_type: rope,
    layer_types: [&a attention, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a,
      *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a],
    hidden_size: 1024, intermediate_size: 2048, num_hidden_layers: 28, num_attention_heads: 16, num_key_value_heads: 4}
ibm-granite/granite-3.1-1b-a400m-instruct:
  parameters: 1_334_628_352
  config: {model_type: granitemoe, vocab_size: 49155, max_position_embeddings: 131072, tie_word_embeddings: true,
    num_local_experts: 32, num_experts_per_tok: 8,
    hidden_size: 1024, intermediate_size: 512, num_hidden_layers: 24, num_attention_heads: 16, num_key_value_heads: 8}
HuggingFaceTB/SmolVLM-256M-Instruct:
  parameters: 256_484_928
  config: {model_type: idefics3, image_token_id: 49190, scale_factor: 4, pad_token_id: 2, tie_word_embeddings: false,
    text_config: {<<: *smol, vocab_size: 49280, tie_word_embeddings: false},
    vision_config: {image_size: 512, patch_size: 16,
      hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12}}
Qwen/Qwen2.5-VL-3B-Instruct:
  parameters: 3_754_622_976
  config: {model_type: qwen2_5_vl, tie_word_embeddings: true,
    text_config: {vocab_size: 151936, max_position_embeddings: 128000,
      rope_parameters: {rope_type: default, rope_theta: 1000000.0, mrope_section: [16, 24, 24]},
      hidden_size: 2048, intermediate_size: 11008, num_hidden_layers: 36, num_attention_heads: 16, num_key_value_heads: 2},
    vision_config: {hidden_size: 1280, intermediate_size: 3420, depth: 32, num_heads: 16, out_hidden_size: 2048}}
Qwen/Qwen3.5-4B:  # the counts of Qwen3.5 are of the language model, without the vision tower
  thinks: true
  parameters: 4_205_751_296
  config: {model_type: qwen3_5, tie_word_embeddings: true,
    text_config: &qwen35 {vocab_size: 248320, max_position_embeddings: 262144, tie_word_embeddings: true, head_dim: 256,
      linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128, linear_value_head_dim: 128,
      hidden_size: 2560, intermediate_size: 9216, num_hidden_layers: 32, num_attention_heads: 16, num_key_value_heads: 4},
    vision_config: {hidden_size: 1024, intermediate_size: 4096, depth: 24, num_heads: 16, out_hidden_size: 2560}}
Qwen/Qwen3.5-9B:
  thinks: true
  parameters: 8_953_803_264
  config: {model_type: qwen3_5, tie_word_embeddings: false,
    text_config: {<<: *qwen35, tie_word_embeddings: false, hidden_size: 4096, intermediate_size: 12288},
    vision_config: {hidden_size: 1152, intermediate_size: 4304, depth: 27, num_heads: 16, out_hidden_size: 4096}}
