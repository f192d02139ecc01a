"""The routes that monitoring systems poll. They share the dashboard's view, which may be seconds old."""

from fastapi import APIRouter, Depends, Request, Response

from reconciler.server import metrics
from reconciler.server.auth import require
from reconciler.server.bodies import answer
from reconciler.server.context import CurrentServer
from reconciler.server.view_cache import ViewCache

router = APIRouter(dependencies=[Depends(require("read"))], tags=["read"])


@router.get("/metrics", response_class=Response)
async def prometheus_metrics(server: CurrentServer, request: Request) -> Response:
    """In Prometheus' text format."""
    cache: ViewCache = request.app.state.view_cache
    body = await cache.use(lambda cached: metrics.exposition(cached, server))
    return Response(body, media_type=metrics.CONTENT_TYPE)


@router.get("/api/process/cluster/list")
async def cluster_list(request: Request) -> Response:
    """The pools, as `{"data": [{"properties": {"name", "clustertype", "nodepools"}}]}`."""
    cache: ViewCache = request.app.state.view_cache
    status = await cache.use(lambda cached: cached.overview.status)
    cluster = {"name": status.target.cluster, "clustertype": status.target.backend, "nodepools": status.pools}
    return answer({"data": [{"properties": cluster}]})
