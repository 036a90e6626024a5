"""What is learned about sessions: their pauses, their sizes, and what the caches keep of them."""
