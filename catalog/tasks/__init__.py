"""What a model is asked: tasks and their values, prompt templates and pairs files."""
