"""Where verdicts change, unless the user says otherwise."""

KL_BUDGET = 0.01
BROKEN_KL = 0.1  # from this mean on, a regime no longer runs the same model
HEADROOM = 8  # a value within this factor of its ceiling is tight
LOSS_TOLERANCE = 0.0025  # a share of FP32's held-out loss
DIFF_TOLERANCE = 0.25  # the share by which a figure that has no interval may differ between two runs
