"""`nemo-like check`: what is wrong with a data set.

The faults of one row are in `data.screening`, since training screens rows for them too. Here are those that
take the whole set or a model to see.
"""
