"""The datasets of a kohya config."""
