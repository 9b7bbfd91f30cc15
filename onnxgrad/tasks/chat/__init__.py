"""Chats and text as examples for a language model."""
