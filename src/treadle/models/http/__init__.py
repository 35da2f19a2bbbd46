"""Models behind HTTP. aiohttp is slow to import, so only a first request loads it."""
