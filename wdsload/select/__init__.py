"""The verbs that choose which samples come. Each has a file of its name."""
