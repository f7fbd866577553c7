"""Building, training, exporting and saving Keras models."""
