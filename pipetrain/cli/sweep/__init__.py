"""`pipetrain -m`: running a command once for each set of overrides."""
