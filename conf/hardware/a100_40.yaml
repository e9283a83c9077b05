gpu: A100 40 GB
device_memory_gib: 39.4  # as torch reports it
