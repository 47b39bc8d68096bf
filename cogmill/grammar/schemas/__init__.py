"""Reading a JSON schema: what it admits, and how much of that can be enforced."""
