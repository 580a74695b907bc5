experiment: activation_audit
study: activation_audit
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
text: bundled:paragraph
text_field: text
encoding: utf-8
max_tokens: null
model: EleutherAI/pythia-160m
seq_len: null
store_tokens: true
kl_budget: 0.01
headroom: 8.0
fail_on: null
