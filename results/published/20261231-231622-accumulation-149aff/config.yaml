experiment: accumulation
study: accumulation
out: results
platform: null
strict: true
native_fp8: auto
quote: false
trials: 64
terms: normal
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
- v100
- a100
- ada
- h100
- b200
promote_every:
- 128
format: fp16
