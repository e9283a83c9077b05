"""Eager stages: each calls the unedited model, replays the ops of earlier stages from a log, and runs its own."""
