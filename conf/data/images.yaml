# Images with a class each.
kind: images
