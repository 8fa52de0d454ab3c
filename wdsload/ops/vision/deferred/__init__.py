"""A Pillow image whose pixels are made only when they are needed."""
