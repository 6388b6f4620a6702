"""The built-in pretraining methods, and `Method`, the base class that a user's method extends too.

The built-in methods are plain PyTorch, and use nothing that a user's method could not use.
"""
