"""Folders of images, read as the model was trained on them."""
