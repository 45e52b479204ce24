"""How good a model's answers are at its task, and how much worse one model's are than another's."""
