"""Bytes from anywhere: local files, S3, HTTP, fsspec and pipes, behind one `Store`."""

from wdsload.storage.backend import Fetched, Stat
from wdsload.storage.store import Store

__all__ = ["Fetched", "Stat", "Store"]
