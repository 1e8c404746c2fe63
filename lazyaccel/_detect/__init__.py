"""Which backends there are, what each package was built for, and which devices to use."""
