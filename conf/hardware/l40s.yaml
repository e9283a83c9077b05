gpu: L40S
device_memory_gib: 44.3  # as torch reports it
