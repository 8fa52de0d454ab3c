"""Find and decode the frames of a video file."""
