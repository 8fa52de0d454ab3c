"""Turn raw files into shards: sources/ has a folder for each kind, and they share the rest."""
