"""Turns chats into texts, and finds the targets in them."""
