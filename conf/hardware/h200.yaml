gpu: H200
device_memory_gib: 139.7  # as torch reports it
