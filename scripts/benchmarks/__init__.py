"""The cases of scripts/bench.py."""
