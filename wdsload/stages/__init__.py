"""Turn stored bytes into batches. Importing this package does not import torch."""
