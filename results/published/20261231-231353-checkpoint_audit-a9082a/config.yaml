experiment: checkpoint_audit
study: checkpoint_audit
out: results
platform: null
strict: true
native_fp8: auto
quote: false
model: HuggingFaceTB/SmolLM2-135M
formats:
- bf16
- fp16
