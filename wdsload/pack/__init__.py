"""Turn raw files into shards: one module per kind of source, and the packer that they share."""
