"""COCO's annotations and images."""
