"""A CSV file of images and their prompts."""
