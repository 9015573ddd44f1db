"""Audio in, transcripts and scores out. Validation decodes through here too."""
