"""A FastAPI app's routes as tools, called in process as the run's principal."""

from treadle.errors import needs_extra

with needs_extra("fastapi"):
    from treadle.routes.dispatch import principal_of
    from treadle.routes.exposure import expose
    from treadle.routes.lifespan import Lifespan
    from treadle.routes.tool import RouteTool, route_tools

__all__ = ["Lifespan", "RouteTool", "expose", "principal_of", "route_tools"]
