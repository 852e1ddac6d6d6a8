"""Models that see images. To add a family, write its `ImageFormat` and `Vision`, and list them in `families`."""
