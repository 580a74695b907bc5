"""How much text goes into a window and into a batch, unless the user or the device's plan says otherwise."""

WINDOW_TOKENS = 512
BATCH_TOKENS = 512
