description: Which tensors to take from which of your quantised files, for the least KL within a size
study: find_mix
model: HuggingFaceTB/SmolLM2-135M
