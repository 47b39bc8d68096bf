"""What a model proves on a card before it serves. A wrong answer is worse than a slow one."""
