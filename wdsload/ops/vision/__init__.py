"""Images and their targets, through the kernel."""
