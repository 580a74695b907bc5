format_version: 1
name: fp8_unscaled_h100
policy: p=f32,c=bf16,o=f32
accumulator: h100
accumulate_every: 16
roles:
  loss: fp32
  norm: fp32
  softmax: fp32
recipe: fp8_unscaled
rules: []
rounding: nearest
overflow: format
subnormals: keep
matmul_precision: highest
loss_scale: none
optimizer_state: fp32
update_rounding: nearest
