"""`pipetrain runs`, and the end of a sweep: runs side by side."""
