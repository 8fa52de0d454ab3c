"""Bytes that a pack reads from elsewhere: files at URLs, fields of shards, and its spools."""
