"""HTTP: kept connections, and checked reads of byte ranges."""
