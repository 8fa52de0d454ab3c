"""What a pack reads through a `Store`: files at URLs, fields of shards, and its spool."""
