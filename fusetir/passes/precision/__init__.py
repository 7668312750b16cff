"""What the option `precision` does to the products of a float32 module."""
