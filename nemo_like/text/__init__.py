"""Everything about text: tokenizers and prompts, scoring, and timed words and subtitles."""
