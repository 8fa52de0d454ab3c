"""The stored formats: tars, indexes, manifests and their like."""
