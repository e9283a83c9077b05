"""The values that the compiler, the schedules and the runtime share."""
