"""`nemo-like check`: what is wrong with a data set."""
