"""The endless plan of a blend."""
