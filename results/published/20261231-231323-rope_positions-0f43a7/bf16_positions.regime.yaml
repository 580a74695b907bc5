format_version: 1
name: bf16_positions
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
