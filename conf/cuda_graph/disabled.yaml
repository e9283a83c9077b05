# Launch every kernel from Python.
enabled: false
