"""Feeds: the steps of a pass, with their bytes."""
