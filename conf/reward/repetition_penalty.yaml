components:
  repetition_penalty: {weight: 1.0}
