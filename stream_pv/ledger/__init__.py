"""What all workers share: one ordered log of messages, and the state that it builds."""
