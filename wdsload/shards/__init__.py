"""Tar shards and the files that describe them: indexes and manifests."""
