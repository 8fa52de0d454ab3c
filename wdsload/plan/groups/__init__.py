"""The groups of `together`: who is in each, and when it comes."""
