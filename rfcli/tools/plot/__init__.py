"""Pictures of a field: in the terminal, and as files. Only the modules that draw files import matplotlib.

Takes an analysis, and returns lines of characters or the bytes of a picture.
"""
