"""Images whose file name is the answer."""
