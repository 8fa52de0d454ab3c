"""This process among the others of its job."""
