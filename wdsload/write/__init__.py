"""Change a dataset's folder: new files go beside the old, and one swap publishes them."""
