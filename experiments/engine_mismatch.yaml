description: How far a serving engine's log-probabilities lie from FP32's, and whether its precision explains that
study: engine_mismatch
model: HuggingFaceTB/SmolLM2-135M-Instruct
