# This machine's own devices.
gpu: null
device_memory_gib: null
