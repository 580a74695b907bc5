description: How far BF16 and FP16 move a model's next-token distributions from FP32
study: kl_vs_fp32
model: HuggingFaceTB/SmolLM2-135M
text: bundled:passages
