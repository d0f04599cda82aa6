"""Pictures of a field: in the terminal, and as files. Only the modules that draw files import matplotlib.

In goes an analysis. Out come lines of characters, or the bytes of a picture.
"""
