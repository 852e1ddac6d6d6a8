"""How an image stands in text, in token ids and on disk. This package imports no torch."""
