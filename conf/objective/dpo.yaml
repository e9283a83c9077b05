# Direct preference optimisation, for data=preference.
kind: dpo
beta: 0.1
reference: null
