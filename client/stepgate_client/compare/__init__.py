"""Compare two traces, and name the first place where the runs part.

`runs` reads a step and merges its ranks and micro-batches. `pairing` lines two steps up, `gaps`
measures a pair, and `rounding` says how large a gap rounding explains. `ops` and `variables` follow
the differences through a step, `wording` tells the first as a finding, and `steps` drives them all.
"""
