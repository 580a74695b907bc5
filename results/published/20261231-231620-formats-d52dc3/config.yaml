experiment: formats
study: formats
out: results
platform: null
strict: true
native_fp8: auto
quote: false
subnormals: keep
overflow: format
rounding: nearest
values:
- 0.1
- 2049.0
- 65519.0
- 65520.0
- 1.0e-05
- 6.0e-08
- 2.0e-08
formats:
- fp32
- tf32
- bf16
- fp16
- e4m3
- e5m2
- e2m1
