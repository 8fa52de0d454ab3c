"""The parts behind `wdsload.transformers`."""
