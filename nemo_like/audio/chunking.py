"""Splits audio that is too long for a model into equal, overlapping chunks."""

from nemo_like.audio import SAMPLE_RATE

OVERLAP = SAMPLE_RATE


def plan_chunks(num_samples: int, chunk_seconds: tuple[int, int]) -> list[tuple[int, int]]:
    """The start and end sample of each chunk. `chunk_seconds` is the smallest and largest size allowed.

    The size chosen leaves the longest last chunk, since a short scrap gives a model little to go on.
    """
    smallest, largest = chunk_seconds
    if num_samples <= largest * SAMPLE_RATE:
        return [(0, num_samples)]

    def starts(size: int) -> range:
        return range(0, num_samples - OVERLAP, size - OVERLAP)

    # min keeps the first of equals, so a tie goes to the smallest size.
    sizes = (seconds * SAMPLE_RATE for seconds in range(smallest, largest + 1))
    size = min(sizes, key=lambda size: starts(size)[-1])
    return [(start, min(start + size, num_samples)) for start in starts(size)]
