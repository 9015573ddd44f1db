"""Tokenizers, prompt formats and scoring."""
