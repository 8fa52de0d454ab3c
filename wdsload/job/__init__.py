"""Finding the ranks of a job, and comparing them."""
