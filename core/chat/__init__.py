"""Conversations: from messages and tools to a prompt, and from tokens to reasoning, text and calls."""
