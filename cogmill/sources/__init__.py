"""Where a model's files come from: folders, the Hub and archives."""
