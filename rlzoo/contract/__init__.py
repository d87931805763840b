"""What every model is: `Model`, its ports, the layout of its actions and their distributions."""
