"""The routes. Each passes its request on to the `Recommender`."""

import asyncio
import re
from importlib.metadata import version
from typing import Any

import pyarrow as pa
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException

from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.serving.http.guard import Guard, refusal
from dgl_dgcnhn.serving.http.live import Live
from dgl_dgcnhn.serving.http.requests import RecommendBody, RecommendQuery, ScoreBody, SimilarQuery
from dgl_dgcnhn.serving.lookup import as_text

_LONG_INTEGER = re.compile(rb'":-?\d{16}')


def _rows(table: pa.Table) -> list[dict[str, Any]]:
    columns = {name: table[name].to_pylist() for name in table.column_names if name not in ("user", "query", "rank")}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _with_empty_ones(lists: list[dict[str, Any]], users: list[Any]) -> list[dict[str, Any]]:
    """One for each user, in turn. A table has no row for a user who has no eligible item."""
    found = {str(each["user"]): each["items"] for each in lists}
    respelled = dict(zip(canonical_ids(as_text(found)).to_pylist(), found.values(), strict=True))
    return [
        {"user": user, "items": found.get(str(user)) or respelled.get(canonical, [])}
        for user, canonical in zip(users, canonical_ids(as_text(users)).to_pylist(), strict=True)
    ]


def _exact_in_javascript(value: Any) -> Any:
    """Returns the answer with text in place of each integer that a double would round."""
    if isinstance(value, dict):
        return {key: _exact_in_javascript(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_exact_in_javascript, value))
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value


class _Answer(JSONResponse):
    def render(self, content: Any) -> bytes:
        body = super().render(content)
        # Searching the text is quicker than walking every answer.
        return super().render(_exact_in_javascript(content)) if _LONG_INTEGER.search(body) else body


def _explain_refusals(app: FastAPI) -> None:
    @app.exception_handler(UserError)
    async def bad_input(_: Request, error: UserError) -> Response:
        return refusal(400, str(error))

    @app.exception_handler(HTTPException)
    async def bad_request(_: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail, dict(error.headers or {}))

    @app.exception_handler(RequestValidationError)
    async def bad_form(_: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        place = ".".join(str(part)[:40] for part in fault["loc"][:2])
        return refusal(422, f"{place}: {fault['msg'].removeprefix('Value error, ')}. See /openapi.json.")


def _add_lists(app: FastAPI, live: Live) -> None:
    # A GET is for one list, and is answered in less time than handing it to a thread would take.
    @app.get("/recommend", summary="One user's list", openapi_extra=RecommendQuery.described())
    async def recommend(request: Request) -> Response:
        asked = RecommendQuery.of(request.query_params.multi_items())
        await asyncio.sleep(0)  # lets the loop read the other sockets, or some clients would wait for two rounds
        model, fresh = live.model, {asked.user: asked.history} if asked.history else None
        table = model.recommend(asked.user, asked.k, fresh=fresh, **asked.options())
        return _Answer({"user": asked.user, "items": _rows(table), "model": model.version})

    @app.post("/recommend", summary="Several users' lists")
    def recommend_to_many(asked: RecommendBody) -> Response:
        table = (model := live.model).recommend(asked.users, asked.k, **asked.options())
        lists: list[dict[str, Any]] = []
        for user, rank, row in zip(table["user"].to_pylist(), table["rank"].to_pylist(), _rows(table), strict=True):
            lists += [{"user": user, "items": []}] * (rank == 1)
            lists[-1]["items"].append(row)
        return _Answer({"lists": _with_empty_ones(lists, asked.users), "model": model.version})

    @app.get("/similar", summary="The items nearest to one", openapi_extra=SimilarQuery.described())
    async def similar(request: Request) -> Response:
        asked = SimilarQuery.of(request.query_params.multi_items())
        table = (model := live.model).similar(asked.item, asked.k, **asked.options())
        return _Answer({"item": asked.item, "items": _rows(table), "model": model.version})

    @app.post("/score", summary="The scores of given pairs")
    def score(asked: ScoreBody) -> Response:
        table = (model := live.model).score(asked.users, asked.items, fresh=asked.histories, explain=asked.explain)
        return _Answer({"scores": table.to_pylist(), "model": model.version})


def _add_state(app: FastAPI, live: Live, registry: CollectorRegistry) -> None:
    ProcessCollector(registry=registry)
    serving = Gauge("dgcnhn_model_info", "The model that is served", ["version"], registry=registry)
    Gauge("dgcnhn_reloads", "Models taken up since the start", registry=registry).set_function(lambda: live.reloads)
    failed = Gauge("dgcnhn_failed_reloads", "Newer models that failed to load", registry=registry)
    failed.set_function(lambda: live.failed_reloads)

    @app.get("/health", summary="The model's version, and whether a newer one failed to load")
    async def health() -> dict[str, Any]:
        model = live.model
        sizes = {"users": len(model.users), "items": len(model.items)}
        return {"status": "ok", "model": model.version, **sizes, "stale": bool(live.fault)}

    @app.get("/metrics", summary="For Prometheus")
    async def metrics() -> Response:
        serving.clear()
        serving.labels(live.model.version).set(1)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def make_app(live: Live, token: str | None) -> FastAPI:
    # The guard checks the token. This only tells clients of it, in /openapi.json.
    asks_for_it = [Depends(HTTPBearer(auto_error=False))] if token else []
    # FastAPI's own pages would have a browser run scripts from the web, where the token is typed.
    app = FastAPI(
        title="dgl-dgcnhn", version=version("dgl-dgcnhn"), docs_url=None, redoc_url=None, dependencies=asks_for_it
    )
    app.add_middleware(Guard, token=token, registry=(registry := CollectorRegistry()))
    _explain_refusals(app)
    _add_lists(app, live)
    _add_state(app, live, registry)
    return app
