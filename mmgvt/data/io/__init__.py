"""Reading a data set's files: images, text, masks, and the names that connect them. Nothing here knows the index."""
