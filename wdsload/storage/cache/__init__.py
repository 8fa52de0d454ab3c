"""The disk cache, which processes share."""
