"""Private: tokenizers and chat templates."""
