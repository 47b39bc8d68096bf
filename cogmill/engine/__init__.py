"""The loop, the scheduler and the page pool. All runtimes share them, and they know no architecture."""
