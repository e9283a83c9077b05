gpu: RTX 3090
device_memory_gib: 23.5  # as torch reports it
