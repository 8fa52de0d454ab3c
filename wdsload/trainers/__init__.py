"""The parts behind `wdsload.transformers` and `wdsload.lightning`."""
