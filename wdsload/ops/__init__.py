"""Operations: from stored bytes to batches. Importing this package does not import torch."""
