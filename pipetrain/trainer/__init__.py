"""Building one rank's part of a job, and running it."""
