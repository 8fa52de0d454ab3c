"""Run the user's own Python, seeded for each sample."""
