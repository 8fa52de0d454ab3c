"""What `--segment`, `--transcode` and `--short-side` do to the items of any source."""
