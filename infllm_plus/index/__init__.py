"""What is known of a text before a question is asked."""
