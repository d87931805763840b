"""What the code around a policy must still do on a robot, as far as its files say."""
