# After the warm-up, the rate falls in a straight line to zero.
name: linear
