components:
  cosine: {weight: 1.0}
