"""What is known of each sample before it is read."""
