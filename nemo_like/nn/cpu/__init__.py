"""Fast paths for decoding, applied to a copy of a finished network."""
