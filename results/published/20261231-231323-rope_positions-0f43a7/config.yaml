experiment: rope_positions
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
- name: bf16_positions
  policy: p=f32,c=bf16,o=f32
  accumulator: fp32
  accumulate_every: 16
  roles:
    loss: fp32
    norm: fp32
    softmax: fp32
  rules:
  - role: positions
    format: bf16
  rounding: nearest
  overflow: format
  subnormals: keep
  matmul_precision: highest
  loss_scale: none
  optimizer_state: fp32
  update_rounding: nearest
text: bundled:long
text_field: text
encoding: utf-8
max_tokens: null
model: HuggingFaceTB/SmolLM2-135M
seq_len: null
store_tokens: true
kl_budget: 0.01
headroom: 8.0
fail_on: null
candidates: []
view: positions
