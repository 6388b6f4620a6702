"""The pretraining methods, each in one file, and `Method`, which a user's own also extends.

They are plain PyTorch, and use nothing that a user's method could not use.
"""
