"""How earlier releases made samples, for resuming the runs that they began."""
