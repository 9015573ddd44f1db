"""From a data set on disk to the tensors of a batch, with Lhotse cuts as the currency.

A row goes through these in order:

- `sources` reads a data set in its own layout, and gives each `cuts.Row` a cut
- `index` numbers the rows of a setting's sources, and `packing` fits them to the model's window
- `corpus` leaves out the rows that the model cannot use, by `screening` and `overlap`
- `sampler` puts the rows' numbers into batches, or `streaming` the rows of a sequential source
- `loader` makes each batch, with `loading`, `dataset` and `augment`
"""
