"""Turn URLs into an opened dataset, whose samples have numbers and places."""
