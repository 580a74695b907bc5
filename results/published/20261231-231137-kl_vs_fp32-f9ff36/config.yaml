experiment: kl_vs_fp32
study: kl_vs_fp32
kv_cache: null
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
regimes:
- fp32
- bf16
- int8
- int4
- nf4
text: bundled:passages
text_field: text
encoding: utf-8
max_tokens: null
model: HuggingFaceTB/SmolLM2-135M
seq_len: null
store_tokens: true
kl_budget: 0.01
headroom: 8.0
fail_on: null
candidates:
- model: data/q8_0.gguf
  regime: fp32
  kv_cache: null
  name: null
- model: data/q4_k_m.gguf
  regime: fp32
  kv_cache: null
  name: null
view: null
