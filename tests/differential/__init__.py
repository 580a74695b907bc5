"""Random programs, really run in 16 bits, against what precision_lab says of them.

`programs` draws one from `steps` and `faults`, and `sources` writes it to a file. `real` runs that without
precision_lab, `claims` asks precision_lab, `trials` does both for a seed, and `checks` says where they disagree.
"""
