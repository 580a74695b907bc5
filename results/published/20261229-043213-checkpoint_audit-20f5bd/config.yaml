experiment: checkpoint_audit
study: checkpoint_audit
out: results/published
platform: null
strict: true
native_fp8: auto
model: HuggingFaceTB/SmolLM2-135M
formats:
- bf16
- fp16
