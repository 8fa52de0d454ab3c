"""Parse, check and run SQL on columns."""
