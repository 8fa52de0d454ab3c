"""Add a table's columns, or other shards' fields, to a dataset's samples."""
