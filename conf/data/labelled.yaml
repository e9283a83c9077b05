# Texts with a class each.
kind: labelled
