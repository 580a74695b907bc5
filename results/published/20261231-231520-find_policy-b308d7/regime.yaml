format_version: 1
name: fp16_fixed
policy: p=f32,c=f16,o=f32
accumulator: fp32
accumulate_every: 16
roles:
  loss: fp32
  norm: fp32
  softmax: fp32
rules:
- role: head
  format: fp32
- role: scores
  format: fp32
rounding: nearest
overflow: format
subnormals: keep
matmul_precision: highest
loss_scale: none
optimizer_state: fp32
update_rounding: nearest
