"""`/v1/responses`, with no stored state: each request brings its whole conversation."""
