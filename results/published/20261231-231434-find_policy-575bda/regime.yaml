format_version: 1
name: int4_fixed
policy: p=f32,c=bf16,o=f32
accumulator: fp32
accumulate_every: 16
roles:
  loss: fp32
  norm: fp32
  softmax: fp32
recipe: int4
rules:
- scope: layers.17.attention.q
  format: bf16
- scope: layers.29.mlp.gate
  format: bf16
- scope: layers.{0,1,2,3,4,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,29}.attention.v
  format: bf16
- scope: layers.{0,1}.attention.out
  format: bf16
- scope: layers.{0,2,9,11,28,29}.mlp.down
  format: bf16
- scope: layers.{1,2,6,8,9,10,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29}.attention.k
  format: bf16
- scope: layers.{28,29}.mlp.up
  format: bf16
rounding: nearest
overflow: format
subnormals: keep
matmul_precision: highest
loss_scale: none
optimizer_state: fp32
update_rounding: nearest
