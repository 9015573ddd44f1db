"""Models on disk. Only this package knows the file and key names of each format. Start at load.py."""
