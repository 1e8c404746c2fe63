"""One module for each subcommand. Each imports its machinery only when it runs."""
