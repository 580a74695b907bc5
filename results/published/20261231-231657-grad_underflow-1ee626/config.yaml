experiment: grad_underflow
study: grad_underflow
out: results
platform: null
strict: true
native_fp8: auto
quote: false
mesh:
  data: 1
  model: 1
regimes:
- fp32
- fp16
- bf16
text: bundled:long
text_field: text
encoding: utf-8
max_tokens: 4096
model: HuggingFaceTB/SmolLM2-135M
seq_len: null
store_tokens: true
batch_tokens: 512
formats:
- fp16
- bf16
loss_scales:
- 1.0
- 256.0
- 65536.0
max_lost: 0.001
