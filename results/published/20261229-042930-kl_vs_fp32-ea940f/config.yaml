experiment: kl_vs_fp32
study: kl_vs_fp32
out: results/published
platform: null
strict: true
native_fp8: auto
mesh:
  data: 1
  model: 1
device_memory: null
three_pass: auto
regimes:
- fp32
- bf16
- fp16
- fp64
text: data/wiki.test.raw
text_field: text
encoding: utf-8
max_tokens: 2048
model: EleutherAI/pythia-160m
seq_len: 256
store_tokens: false
kl_budget: 0.01
fail_on: null
candidates: []
