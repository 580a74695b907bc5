experiment: find_mix
study: find_mix
out: results
platform: null
strict: true
native_fp8: auto
quote: false
mesh:
  data: 1
  model: 1
device_memory: null
three_pass: auto
text: bundled:passages
text_field: text
encoding: utf-8
max_tokens: null
model: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: null
store_tokens: true
candidates:
- model: data/instruct/Q4_0.gguf
  regime: fp32
  kv_cache: null
  name: null
- model: data/instruct/IQ4_NL.gguf
  regime: fp32
  kv_cache: null
  name: null
- model: data/instruct/Q4_K_M.gguf
  regime: fp32
  kv_cache: null
  name: null
- model: data/instruct/Q5_K_M.gguf
  regime: fp32
  kv_cache: null
  name: null
- model: data/instruct/Q8_0.gguf
  regime: fp32
  kv_cache: null
  name: null
max_size: 103668480
verify_text: bundled:long
