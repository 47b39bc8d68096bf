"""Front doors over HTTP: Cog, OpenAI's protocol and Ray Serve. They translate, and do nothing else."""
