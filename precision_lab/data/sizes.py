"""How much text goes into a window and into a batch, unless the user or the device's plan says otherwise."""

WINDOW_TOKENS = 512
TRAINING_WINDOW_TOKENS = 64
BATCH_TOKENS = 512
# A study keeps a row of figures for each token and regime, so it reads more than this only if `max_tokens` says so.
MOST_TOKENS_UNASKED = 2_000_000
