# Token ids, made beforehand.
kind: tokens
