"""Has a copy of this process answer packages' questions, so that only real use starts a runtime."""
