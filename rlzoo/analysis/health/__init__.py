"""What training did to a network, seen on real observations."""
