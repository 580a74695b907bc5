experiment: fp8_attention
study: attention
out: results
platform: null
strict: true
native_fp8: auto
quote: false
regimes:
- fp32
- bf16_fused
- fp8_attention
- name: h100
  policy: p=f32,c=bf16,o=f32
  accumulator: h100
  accumulate_every: 16
  roles:
    loss: fp32
    norm: fp32
    softmax: fp32
  attention: fp8
  rules: []
  fused: true
  rounding: nearest
  overflow: format
  subnormals: keep
  matmul_precision: highest
  loss_scale: none
  optimizer_state: fp32
  update_rounding: nearest
- name: h100_promoted
  policy: p=f32,c=bf16,o=f32
  accumulator: h100
  accumulate_every: 16
  promote_every: 128
  roles:
    loss: fp32
    norm: fp32
    softmax: fp32
  attention: fp8
  rules: []
  fused: true
  rounding: nearest
  overflow: format
  subnormals: keep
  matmul_precision: highest
  loss_scale: none
  optimizer_state: fp32
  update_rounding: nearest
lengths:
- 512
- 2048
- 8192
- 32768
- 131072
queries: 8
head_size: 64
value_mean: 1.0
