experiment: accumulation
study: accumulation
out: results/published
platform: null
strict: true
native_fp8: auto
trials: 64
lengths:
- 16
- 64
- 256
- 1024
- 4096
- 16384
accumulate_every:
- 1
- 16
accumulators:
- fp32
- fp16
- bf16
format: fp16
