components:
  execution: {weight: 1.0}
