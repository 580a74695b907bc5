"""Which tensors to take from which of several quantised files, for the least KL within a size."""
