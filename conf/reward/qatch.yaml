components:
  qatch: {weight: 1.0}
