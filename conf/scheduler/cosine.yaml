# After the warm-up, the rate falls along half a cosine to zero.
name: cosine
