description: Whether the error of BF16 and FP16 grows along the window
study: kl_vs_fp32
view: positions
model: HuggingFaceTB/SmolLM2-135M
text: bundled:passages
