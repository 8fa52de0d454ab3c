"""The indexer: `make` is the mechanism, and each `in_*` module is a place for its indexes."""
