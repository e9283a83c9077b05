# Prompts and responses.
kind: instruct
