"""Which runtimes have started in this process, and what that means for a fork."""
