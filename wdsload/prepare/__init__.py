"""The verbs that say what is done to samples. Each has a file of its name."""
