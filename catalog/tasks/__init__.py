"""What a model is asked: operand grids, prompt templates and pairs files."""
