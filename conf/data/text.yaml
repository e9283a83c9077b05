# Running text, packed into sequences.
kind: text
