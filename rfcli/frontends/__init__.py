"""Each front end turns one kind of target into a layer list."""
