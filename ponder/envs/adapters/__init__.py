"""Other libraries' envs and games, presented as Gymnasium envs."""
