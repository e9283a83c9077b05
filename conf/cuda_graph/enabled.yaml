# Capture and replay the regions that are safe.
enabled: true
