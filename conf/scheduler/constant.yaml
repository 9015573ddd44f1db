# After the warm-up, the rate stays at its peak.
name: constant
