"""skrl: the roles in an agent's file, and what its YAML says of each model."""
