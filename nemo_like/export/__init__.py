"""Writes a model for another runtime, and checks it there. Start at run.py."""
