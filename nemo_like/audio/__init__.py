"""Reading sound and pictures from media, finding speech, and cutting it into windows.

`io` is the way in. It opens a file through `containers`, which uses `joins` and `ffmpeg`, and `samples` turns
what it reads into a model's input, unless `channels` finds a speaker on each channel. `vad` finds the speech
in that, and `chunking` cuts it at the pauses.
"""

SAMPLE_RATE = 16_000
