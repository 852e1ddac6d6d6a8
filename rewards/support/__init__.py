"""What all three packages need. It lives here because `rewards` is the one package that the others may import."""
