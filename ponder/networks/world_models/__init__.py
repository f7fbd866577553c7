"""The networks of learned models: the ensemble of PETS, and MuZero's."""
