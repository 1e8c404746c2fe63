"""What the tests share: simulated machines, stand-in drivers and fresh processes."""
