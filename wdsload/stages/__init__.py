"""Holds only `video`, whose path is public."""
