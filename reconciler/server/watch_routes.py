"""The routes that are polled. They share one reading, which may be a moment old."""

from fastapi import APIRouter, Depends, Response
from msgspec.structs import replace

from reconciler.model.gpu_map import Overview
from reconciler.server import metrics
from reconciler.server.auth import require
from reconciler.server.bodies import answer
from reconciler.server.openapi import described
from reconciler.server.parts import Served
from reconciler.server.view_cache import Shared, Sight
from reconciler.wire.api import PREFIX

router = APIRouter(dependencies=[Depends(require("read"))], tags=["read"])


@router.get(f"{PREFIX}/overview", openapi_extra=described(Overview))
async def overview(parts: Served, lookout: Shared) -> Response:
    """The status, and who has each GPU."""
    return await lookout.use(
        lambda sight: answer(replace(sight.overview, status=parts.with_news(sight.overview.status)))
    )


@router.get("/metrics", response_class=Response)
async def prometheus_metrics(parts: Served, lookout: Shared) -> Response:
    """In Prometheus' text format."""
    body = await lookout.use(lambda sight: metrics.exposition(sight, parts))
    return Response(body, media_type=metrics.CONTENT_TYPE)


@router.get("/api/process/cluster/list")
async def cluster_list(lookout: Shared) -> Response:
    """The pools, as `{"data": [{"properties": {"name", "clustertype", "nodepools"}}]}`."""

    def listing(sight: Sight) -> Response:
        status = sight.overview.status
        cluster = {
            "name": status.target.cluster,
            "clustertype": status.target.backend,
            "nodepools": status.pools,
        }
        return answer({"data": [{"properties": cluster}]})

    return await lookout.use(listing)
