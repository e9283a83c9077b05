gpu: A100 80 GB
device_memory_gib: 79.1  # as torch reports it
