components:
  rouge:
    args: {use_stemmer: false}
