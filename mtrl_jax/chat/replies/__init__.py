"""How each model family writes a whole reply: its reasoning, its calls and its end."""
