"""The Lightning modules, and the run that `nemo-like train` builds from them."""
