"""The native model: its layers, and the runner that turns the engine's steps into forward passes."""
