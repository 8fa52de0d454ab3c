"""Each kind of raw files that `wdsload pack` takes."""
