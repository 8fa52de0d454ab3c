"""Turn a field's bytes into a value."""
