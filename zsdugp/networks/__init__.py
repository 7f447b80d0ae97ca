"""The unrolled network of the method `zsdugp`, the decoder of the method `paper`, their optimisers and weights."""
