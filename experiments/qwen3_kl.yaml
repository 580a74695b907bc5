description: The published comparison of BF16 and FP16, Qwen3-0.6B on one paragraph of about 80 tokens
study: kl_vs_fp32
model: Qwen/Qwen3-0.6B
text: bundled:paragraph
