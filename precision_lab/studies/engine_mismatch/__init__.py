"""How far a serving engine's log-probabilities lie from FP32's, and whether its precision explains that."""
