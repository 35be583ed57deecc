"""Prompts as tokens, and whether the model's answers to them are right."""
