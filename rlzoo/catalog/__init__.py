"""Options, zoo.toml and the registry. Nothing here imports torch, gymnasium or numpy."""
