"""Building, training, exporting and saving PyTorch modules."""
