"""Phase alignment of the averages and shots of one image, before their lines are combined."""
