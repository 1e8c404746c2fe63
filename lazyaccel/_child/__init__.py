"""Fresh Python processes that talk over pipes of their own, and always end."""
