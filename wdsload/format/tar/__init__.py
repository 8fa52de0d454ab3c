"""Read and write tars."""
