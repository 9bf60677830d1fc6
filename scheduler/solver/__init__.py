"""Place a whole set at once. `problem` is the interface: plain arrays in, a verdict out."""
