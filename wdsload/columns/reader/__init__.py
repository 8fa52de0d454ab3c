"""The one reader of CSV, JSON and Parquet tables."""
