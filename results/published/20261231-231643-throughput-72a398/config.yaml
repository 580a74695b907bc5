experiment: throughput
study: throughput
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
- bf16
- fp16_scaled
- device_default
batch_size: 8
seq_len: 128
heads: 2
layers: 1
width: 128
vocabulary: 512
model: null
min_seconds: 0.1
repeats: 5
warmup: 2
matmul_size: 1024
