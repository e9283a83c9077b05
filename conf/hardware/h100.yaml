gpu: H100
device_memory_gib: 79.1  # as torch reports it
