"""The backends: what each vendor declares, how its devices are found, and who is built for it."""
