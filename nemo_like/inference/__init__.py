"""Audio in, transcripts and scores out. Validation and the viewer decode through here too.

A file goes through these in order:

    inputs       a path, samples or a row becomes a Clip
    reader       cuts it into windows: of the mix, or of each channel
    transcribe   the long-form loop, which batches the windows of all clips
    encode       the encoder, on the model that `prepare` made for the job
    nonspeech    whether anyone speaks in a window, and `language`: in which language
    decode       searches for a window's text, and tries again when `hypothesis` finds a fault
    timestamps   times its words
    results      merges the windows into a Transcript
    outputs      writes it

`bulk` runs that over many rows and ranks, `evaluate` scores the outcome, and `stream` gives text as it comes.
"""
