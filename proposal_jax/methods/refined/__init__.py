"""A box head on a feature pyramid, which regresses boxes and predicts their IoU."""
