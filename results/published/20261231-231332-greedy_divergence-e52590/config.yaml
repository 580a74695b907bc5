experiment: greedy_divergence
study: greedy_divergence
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
- fp16
text: bundled:prompts
text_field: text
encoding: utf-8
max_tokens: null
model: HuggingFaceTB/SmolLM2-135M
seq_len: null
store_tokens: true
new_tokens: 32
batch_sizes:
- 4
- 1
