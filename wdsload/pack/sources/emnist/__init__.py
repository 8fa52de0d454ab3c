"""EMNIST and MNIST."""
