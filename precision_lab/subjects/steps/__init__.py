"""A train step as a subject: its two passes and its update, or else one that was written by hand."""
