"""What a pipeline was asked to do, as plain data, and the checks on it."""
