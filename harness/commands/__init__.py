"""What a user asks for. A command decides what to try next, and the runner tries it."""
