"""The f64 answer, the error that a correct kernel may make, and the comparison of the two."""
