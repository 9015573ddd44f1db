# The data settings at their defaults.
