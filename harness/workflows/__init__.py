"""What a user asks for. A workflow decides what to try next, and the runner tries it."""
