"""All that is particular to index=False."""
