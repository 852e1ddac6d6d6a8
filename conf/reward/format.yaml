components:
  format: {weight: 1.0}
