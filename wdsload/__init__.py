"""Fast, exact, resumable loading of webdataset tar shards."""

__version__ = "0.1.0"
