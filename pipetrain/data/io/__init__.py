"""Reading users' files."""
