"""Shards that exist already, or a saved selection of them."""
