"""rl_games: its networks, and how its players turn their outputs into actions."""
