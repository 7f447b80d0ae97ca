"""The smooth shading that receive coils leave in a root-sum-of-squares image, from a prescan or from the image."""
