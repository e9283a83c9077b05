# Distillation from a frozen teacher.
kind: distill
teacher: null
temperature: 1.0
alpha: 0.5
