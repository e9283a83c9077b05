"""The context of a rank, and communication between ranks."""
