components:
  accuracy: {weight: 1.0}
