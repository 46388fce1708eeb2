"""What outlasts the editor's window: figures, which can be counted again, and the user's choices."""
