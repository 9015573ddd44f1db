"""Reading media, resampling and chunking."""

SAMPLE_RATE = 16_000
