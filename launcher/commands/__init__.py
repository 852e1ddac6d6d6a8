"""One module per command. Each is imported only when it is called, to keep the light ones quick."""
